"""The `compare` command. It reads only what runs have stored, and imports neither torch nor Lightning."""
