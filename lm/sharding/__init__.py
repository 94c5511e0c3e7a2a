"""A model whose weights are spread over the processes, by torch's `fully_shard`."""
