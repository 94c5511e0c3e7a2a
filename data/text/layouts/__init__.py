"""Read a raw row, in any of the usual layouts, as a prompt and its answer."""
