"""Models that no folder or Hub id names: a new one, and one that the caller has loaded."""
