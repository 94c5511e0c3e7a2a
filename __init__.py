"""Train policies from demonstrations, rewards or logged decisions."""
