"""Stores, the keys and entries that builds keep in them, and the lookup that joins the two."""
