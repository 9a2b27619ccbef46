"""Checkpoint dialects: the many ways of storing experts, read into the canonical formats."""
