"""From a user's files to a checked log."""
