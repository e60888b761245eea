"""The one atomic write, the one lock and the one sweep, and the temporary files that rest on them."""
