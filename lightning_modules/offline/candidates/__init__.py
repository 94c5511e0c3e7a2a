"""The policies that are trained side by side, and which of them acts."""
