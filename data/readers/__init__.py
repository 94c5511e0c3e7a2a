"""From `data.path` to rows and tables."""
