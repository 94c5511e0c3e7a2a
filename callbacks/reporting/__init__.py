"""Results as people read them: the closing lines, the report page and the model card."""
