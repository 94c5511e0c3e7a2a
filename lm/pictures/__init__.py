"""Pictures: reading them, their tokens, and what a model makes of them."""
