"""The autotuner that FlashInfer and TensorRT-LLM have in common, after their autotuner.py."""

import functools
from contextlib import contextmanager

import torch

from .boundary import require


class Autotuner:
    def __init__(self):
        self.is_tuning = False
        self.fallbacks = []  # the calls for which no tactic had been timed
        self._most_tokens = {}

    @contextmanager
    def autotune(self, tune_mode=True):
        before, self.is_tuning = self.is_tuning, tune_mode
        try:
            yield
        finally:
            self.is_tuning = before

    def choose(self, op, ids_TK, tune_max_num_tokens=None):
        """Tuning covers one K, and token counts up to the given limit or else up to the call's."""
        tokens, top_k = ids_TK.shape
        covered = self._most_tokens.get((op, top_k), 0)
        if self.is_tuning:
            capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            require(not capturing, "profiling cannot begin during graph capture")
            torch.rand(1)  # some inputs are drawn from the default generator
            self._most_tokens[op, top_k] = max(covered, tune_max_num_tokens or tokens)
        elif tokens > covered:
            self.fallbacks.append((op, tokens, top_k))

    def tuned(self, function):
        """A FlashInfer entry point, choosing its tactic first. Only keywords are looked at."""

        @functools.wraps(function)
        def run(*args, **kwargs):
            ids = kwargs.get("token_selected_experts", kwargs.get("topk_ids"))
            if ids is not None:
                ids = ids[0] if isinstance(ids, tuple) else ids
                self.choose(function.__name__, ids, kwargs.get("tune_max_num_tokens"))
            return function(*args, **kwargs)

        return run
