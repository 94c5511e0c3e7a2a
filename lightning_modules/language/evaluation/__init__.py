"""Score a held-out split, and show its answers."""
