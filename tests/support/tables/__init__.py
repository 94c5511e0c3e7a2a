"""Generated logs and markets."""
