"""A call, from its arguments to its result. `pipeline.py` is the place to start reading.

Shapes: T tokens, H hidden size, E experts, K experts per token.
"""
