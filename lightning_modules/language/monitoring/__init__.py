"""What a researcher sees of a language run: its rows beforehand, its rollouts and its health, and its scores by row."""
