"""The layers beside the experts, on the CPU kernel. Elsewhere they stay torch's."""
