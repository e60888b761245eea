"""Routes other packages' compiles and links through cudalink."""
