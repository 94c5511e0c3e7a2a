"""What is trained of a language model, and which weights it started from."""
