"""Whether a run that is broken off resumes exactly."""
