"""A trading policy that answers in text: its prompt, its answer, and generated trajectories."""
