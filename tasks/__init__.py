"""What is being learned. Nothing here knows of Lightning or of an algorithm."""
