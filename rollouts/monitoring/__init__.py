"""Watch finished rollouts: their metrics, their failures, their log, and whether they teach anything."""
