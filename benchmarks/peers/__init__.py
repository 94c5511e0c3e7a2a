"""The libraries that we are compared with. Each runs in an environment of its own."""
