"""Counting coloured shapes in pictures that are drawn on the spot."""
