"""The ways to add a token to many answers at once: on a CPU, on a GPU, and through `generate`."""
