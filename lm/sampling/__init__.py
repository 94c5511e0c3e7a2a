"""Writing answers from the weights that are being trained."""
