"""The command line: its commands, its config files, and what it shows in a terminal."""
