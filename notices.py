"""What a run tells its user. The command line shows the `litpolicy` logger; the report keeps the warnings."""

import logging

log = logging.getLogger("litpolicy")


class Warnings(list[str]):
    """Warnings in the order first seen."""

    def add(self, message: str) -> None:
        """Log and keep a warning, once."""
        if message not in self:
            self.append(message)
            log.warning("Warning: %s", message)
