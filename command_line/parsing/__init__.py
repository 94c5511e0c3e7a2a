"""Our parser, on jsonargparse."""
