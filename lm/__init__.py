"""What every language-model algorithm shares. Nothing here knows of Lightning."""
