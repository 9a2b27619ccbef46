"""Streams that know which launches they have waited for, and memory that notices a race."""

import functools

import torch

from .boundary import require


class Stream(torch.cpu.Stream):
    """Make it current with `torch.cpu.stream`. An event is the set of launches before it."""

    def __init__(self):
        self.launches = frozenset()

    def record_event(self):
        return self.launches

    def wait_event(self, event):
        self.launches |= event


def with_one_workspace(function):
    """For a kernel whose scratch memory is the same on every stream."""
    earlier = set()

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if isinstance(stream := torch.cpu.current_stream(), Stream):
            require(earlier <= stream.launches, "another stream may still be using the workspace")
            earlier.add(object())
            stream.launches |= earlier
        return function(*args, **kwargs)

    return launch
