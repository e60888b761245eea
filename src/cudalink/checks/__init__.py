"""What would go wrong in silence, and the cause and remedy of a native failure."""
