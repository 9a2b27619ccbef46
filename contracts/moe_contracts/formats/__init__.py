"""The canonical weight formats."""
