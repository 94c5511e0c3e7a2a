"""Engines, grammars, templates and GPU jobs for the tests of language models."""
