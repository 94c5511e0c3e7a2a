"""The shipped recipes: `--config NAME.yaml` finds them here."""
