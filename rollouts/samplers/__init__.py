"""What writes answers for a collector: the protocol, a model in this process, and vLLM servers."""
