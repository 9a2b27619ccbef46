"""The ranks that share a layer, and how they reach one verdict."""

import contextlib
import json
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_core.config import Mapping

_stage_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


class MoERankError(ValueError, RuntimeError):
    """The ranks disagree, or another rank has failed."""


class Ranks:
    """One pipeline stage: `size` ranks, of which this one is number `index`."""

    def __init__(self, mapping: Mapping) -> None:
        self.size = mapping.tp_size
        self.index = mapping.tp_rank
        self.group = _stage_group(mapping) if self.size > 1 else None
        self._gpu = torch.device("cuda")

    def use_device(self, device: torch.device) -> None:
        """Name this rank's GPU, for a group that cannot carry host messages on the CPU."""
        if device.type == "cuda":
            self._gpu = device

    @contextlib.contextmanager
    def together(self, action: str) -> Iterator[dict[str, Any]]:
        """A block that succeeds on all ranks or raises on all.

        Whatever the block puts into the yielded dict, in JSON's types, must be equal everywhere.
        """
        facts: dict[str, Any] = {}
        if self.size == 1:
            yield facts
            return
        try:
            yield facts
        except Exception as error:
            self.gather_json(action, {"error": f"{type(error).__name__}: {error}"})
            raise
        answers = self.gather_json(action, {"facts": facts})
        for rank, answer in enumerate(answers):
            if "error" in answer:
                raise MoERankError(f"rank {rank} failed at {action}: {answer['error']}")
        if differences := _differences([answer["facts"] for answer in answers]):
            raise MoERankError(f"the ranks disagree at {action}. " + " ".join(differences))

    def gather_ints(self, values: list[int]) -> list[list[int]]:
        """Each rank's list. All must have the same length."""
        return self._gather(torch.tensor(values, dtype=torch.int64, device="cpu")).tolist()

    def gather_json(self, action: str, value: Any) -> list[Any]:
        """Each rank's value. It is an error if the ranks are at different actions."""
        if self.size == 1:
            return [value]
        text = json.dumps([action, value]).encode()
        longest = max(length for (length,) in self.gather_ints([len(text)]))
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        answers = [json.loads(row.numpy().tobytes()) for row in self._gather(padded)]
        for rank, (other, _) in enumerate(answers):
            if other != answers[0][0]:
                raise MoERankError(
                    f"the ranks are out of step: rank 0 is {answers[0][0]}, rank {rank} is {other}"
                )
        return [value for _, value in answers]

    def _gather(self, row: Tensor) -> Tensor:
        row = row.to("cpu" if _has_cpu_backend(self.group) else self._gpu)
        rows = row.new_empty(self.size, len(row))
        dist.all_gather(list(rows), row, group=self.group)
        return rows.cpu()


def _differences(facts: list[dict[str, Any]]) -> list[str]:
    found = []
    for key, first in facts[0].items():
        others = [(rank, f.get(key)) for rank, f in enumerate(facts) if f.get(key) != first]
        if others:
            rank, value = others[0]
            found.append(f"{key}: rank 0 has {first!s:.300}, rank {rank} has {value!s:.300}.")
    return found


def _has_cpu_backend(group: ProcessGroup | None) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def _stage_group(mapping: Mapping) -> ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError(
            f"the mapping has {mapping.world_size} ranks, but torch.distributed is not "
            "initialized: start them with torchrun and call init_process_group"
        )
    parent = mapping.group or dist.group.WORLD
    if not isinstance(parent, ProcessGroup):
        raise ValueError(f"Mapping.group must be a process group with this rank in it: {parent!r}")
    size = parent.size()
    if size == mapping.tp_size and (mapping.group is not None or mapping.pp_size == 1):
        return parent
    if size != mapping.world_size:
        raise ValueError(f"the mapping has {mapping.world_size} ranks, but its group has {size}")
    # By the group's own rank, so that a wrong `Mapping.rank` is reported rather than waited for.
    first = parent.rank() // mapping.tp_size * mapping.tp_size
    members = tuple(dist.get_process_group_ranks(parent)[first : first + mapping.tp_size])
    groups = _stage_groups.setdefault(parent, {})
    if members not in groups:
        device = torch.device("cpu" if _has_cpu_backend(parent) else "cuda")
        timeout = parent._get_backend(device).options._timeout
        groups[members] = dist.new_group(
            list(members), timeout, dist.get_backend(parent), use_local_synchronization=True
        )
    return groups[members]
