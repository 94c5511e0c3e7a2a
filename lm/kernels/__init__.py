"""Fast replacements for parts of a stock model. The self-check compares each with the original."""
