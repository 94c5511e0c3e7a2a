"""What all algorithms share: the update loop, metrics, schedules and resuming."""
