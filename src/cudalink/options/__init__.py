"""The two option classes. Each of their fields is one row of a table, which holds all that is known of the option."""
