"""The two option classes, and the tables that turn their fields into flags."""
