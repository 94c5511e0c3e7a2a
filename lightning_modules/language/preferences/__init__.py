"""What the algorithms that learn from pairs of answers share."""
