"""Score a policy on the splits of a log, beside its baselines, and put the result into words."""
