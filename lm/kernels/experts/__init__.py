"""Frozen experts with their LoRA adapter, which is applied to the routed tokens and never folded into their weights."""
