"""Markdown and plots that several pages share."""
