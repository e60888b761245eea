"""Stores of bytes, and the entries and manifests that builds keep in them."""
