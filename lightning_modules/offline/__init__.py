"""What algorithms that learn from logged decisions share."""
