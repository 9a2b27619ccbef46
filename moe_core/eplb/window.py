"""Each layer's load by expert, over a decaying window. It stays on the layers' device."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_core.layer import ConfigurableMoE, store_of


class HostCopy:
    """A tensor on its way to the host. Starting the copy does not wait for a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.is_queued = tensor.is_cuda
        self._copy = tensor.to("cpu", non_blocking=self.is_queued)
        if self.is_queued:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self.is_queued:
            self._arrival.synchronize()
        return self._copy.clone()  # not pinned: to free pinned memory is a call to CUDA


class LoadWindow:
    """Switches counting on for these layers, from zero."""

    def __init__(self, layers: Sequence[ConfigurableMoE], decay: float) -> None:
        self._layers, self._decay = layers, decay
        self._ends = [0, *itertools.accumulate(layer.problem.num_experts for layer in layers)]
        self._loads = torch.zeros(self._ends[-1], dtype=torch.float32, device=layers[0].device)
        if decay == 1:
            self._loads = self._loads.long()  # a total without end outgrows float32
        for layer in layers:
            store_of(layer).slots.counting = True
            store_of(layer).slots.take_counts()

    def advance(self, *, keep_counts: bool) -> None:
        loads = self._loads.to(self._layers[0].device)  # the layers may have been moved
        loads = loads if self._decay == 1 else loads * self._decay
        counts = [store_of(layer).slots.take_counts().to(loads.device) for layer in self._layers]
        self._loads = loads + torch.cat(counts) if keep_counts else loads

    def own_share(self, index: int) -> Tensor:
        """This rank's part of a layer's load, [E]: the parts of all ranks add up to the whole."""
        loads = self._loads[self._ends[index] : self._ends[index + 1]]
        mapping = self._layers[index].model_config.mapping
        is_repeat = mapping.dp_size == 1 and mapping.tp_rank > 0  # of the tokens of rank 0
        return torch.zeros_like(loads) if is_repeat else loads

    def close(self) -> None:
        for layer in self._layers:
            store_of(layer).slots.counting = layer.model_config.moe_load_balancer is not None
