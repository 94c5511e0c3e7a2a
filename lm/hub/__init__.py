"""Finding, loading and saving models, in folders and on the Hub."""
