"""A run as a job: its folder, its files, its processes and the signals that stop it."""
