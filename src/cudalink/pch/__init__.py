"""All that is known of precompiled headers. `automatic` is the way in, and `named` is for PCH files that users name."""


class Unusable(Exception):
    """No PCH can serve the source, which has to be compiled plainly. The text says why."""


class Light(Unusable):
    """The includes turned out not to need a PCH."""
