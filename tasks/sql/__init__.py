"""Text to SQL: a sandbox for untrusted queries, the reward, and a generated shop."""
