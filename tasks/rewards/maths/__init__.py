"""What `math_answer` is made of: finding a text's final answer, reading its notation and unit, and comparing two."""
