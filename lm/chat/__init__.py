"""Chat templates: rendering, reasoning, and what a model writes in its turn."""
