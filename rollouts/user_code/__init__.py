"""Import and run a user's code, such as rewards and tools, without letting it end or hang the run."""
