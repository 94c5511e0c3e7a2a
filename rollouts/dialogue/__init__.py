"""An episode as the model sees it: its replies as messages, and its history as tokens."""
