"""Reading, splitting and tokenising rows. Nothing here knows of Lightning."""
