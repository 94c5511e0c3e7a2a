"""Import a user's code, such as rewards and tools, and keep its failures and side effects from the run."""
