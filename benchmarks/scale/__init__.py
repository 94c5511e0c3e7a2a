"""Time and memory as the model, the data or the run grows."""
