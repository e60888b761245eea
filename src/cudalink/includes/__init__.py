"""What a compile read from disk, and whether that is still so. The folder std has the standard headers."""

import os

STANDARD_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "std")
