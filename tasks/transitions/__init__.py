"""Score a policy on logged decisions: in a Gymnasium environment, or by an estimate where there is none."""
