"""Which expert is in which slot, and which slot each token goes to."""
