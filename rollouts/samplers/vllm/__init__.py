"""Sampling on stock vLLM servers, over HTTP. vLLM itself is never imported."""
