"""What IQL learns, and how well its estimates hold."""
