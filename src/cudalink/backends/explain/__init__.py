"""From a native failure to an error that gives the cause and the remedy. The backends' `explain` methods share this."""
