"""Play episodes and have them rewarded. Nothing here knows of a trainer or an algorithm."""
