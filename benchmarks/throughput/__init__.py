"""Where the time goes, and how it compares with that of the peers."""
