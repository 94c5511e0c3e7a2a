"""Which text rows are trained on, and which are held out and scored."""
