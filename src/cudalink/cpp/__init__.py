"""What a compile read from disk, and whether that is still so."""
