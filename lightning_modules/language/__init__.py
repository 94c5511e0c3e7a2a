"""What the language-model algorithms share."""
