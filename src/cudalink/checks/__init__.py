"""What the native libraries would let pass in silence. These checks are pure: they read only what they are given."""
