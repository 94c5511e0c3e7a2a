"""What the language algorithms learn."""
