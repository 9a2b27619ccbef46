class MoERankError(ValueError, RuntimeError):
    """The ranks disagree, or another rank has failed."""
