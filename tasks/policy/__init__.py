"""A trained offline policy by itself, for any task of logged decisions: how it acts, and its files."""
