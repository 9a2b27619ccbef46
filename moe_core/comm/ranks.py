"""The ranks that share a layer, and the small messages that keep them in step."""

import contextlib
import json
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_contracts import TensorSpec
from moe_core.config import Mapping

from .errors import MoERankError
from .interrupts import HeldInterrupt
from .messages import all_gather_bytes, has_cpu_backend, timeout_of

Transport = Callable[[bytes], list[bytes]]  # as `Communication.all_gather_bytes`
_stage_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


class Ranks:
    """One pipeline stage: `size` ranks, of which this one is number `index`."""

    def __init__(self, mapping: Mapping, device: torch.device | None = None) -> None:
        self.size = mapping.tp_size
        self.index = mapping.tp_rank
        self.group = _stage_group(mapping) if self.size > 1 else None
        self._gpu = torch.device("cuda")
        self._owner: dict[str, str] = {}
        if device is not None:
            self.use_device(device)

    def agree_on_name(self, kind: str) -> None:
        """A collective. From now on, a message that is meant for another `kind` is an error."""
        name = self.gather(f"naming the {kind}", secrets.token_hex(8))[0]
        self._owner = {f"the {kind} that they call": name}

    def use_device(self, device: torch.device) -> None:
        """Name this rank's GPU, for a group that cannot carry host messages on the CPU."""
        if device.type == "cuda":
            self._gpu = device

    def gather(
        self,
        action: str,
        value: Any = None,
        same: dict[str, Any] | None = None,
        via: Transport | None = None,
    ) -> list[Any]:
        """Each rank's `value`, in JSON's types.

        All raise MoERankError if one has failed, is at another `action`, or differs in `same`.
        """
        if self.size == 1:
            return [value]
        same = self._owner | (same or {})
        messages = self._exchange({"action": action, "value": value, "same": same}, via)
        if isinstance(messages, bytes):  # the usual case, where there is nothing to compare
            return [json.loads(messages)["value"]] * self.size
        for rank, message in enumerate(messages):
            if "error" in message:
                raise MoERankError(f"rank {rank} failed at {message['action']}: {message['error']}")
        for rank, message in enumerate(messages):
            if message["action"] != messages[0]["action"]:
                raise MoERankError(
                    f"the ranks are out of step: rank 0 is {messages[0]['action']}, "
                    f"rank {rank} is {message['action']}"
                )
        if differences := " ".join(_differences([message["same"] for message in messages])):
            raise MoERankError(f"the ranks disagree at {action}. {differences}")
        return [message["value"] for message in messages]

    def to_first(self, sender: int, tensor: Tensor | None, spec: TensorSpec) -> Tensor:
        """Rank 0 gets the `sender`'s tensor, on the CPU. The other ranks get a meta tensor."""
        blank = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        if self.index not in (0, sender):
            return blank
        if tensor is not None and sender == 0:
            return tensor.cpu()
        device = torch.device("cpu") if has_cpu_backend(self.group) else self._gpu
        data = torch.empty(blank.nbytes, dtype=torch.uint8, device=device)
        values = data.view(spec.dtype).view(spec.shape)
        if tensor is not None and self.index == sender:
            values.copy_(tensor)
            dist.send(data, group=self.group, group_dst=0)
            return blank
        dist.recv(data, group=self.group, group_src=sender)
        return values.cpu()

    def report_failure(self, action: str, error: Exception, via: Transport | None = None) -> None:
        """Have the other ranks raise in their next `gather`."""
        if self.size > 1:
            self._exchange({"action": action, "error": f"{type(error).__name__}: {error}"}, via)

    @contextlib.contextmanager
    def all_or_none(self, action: str) -> Iterator[dict[str, Any]]:
        """A block that succeeds on all ranks or raises on all.

        Whatever the block puts into the yielded dict must be equal everywhere.
        """
        same: dict[str, Any] = {}
        try:
            yield same
        except MoERankError:  # from a `gather` in the block, so all have heard of it
            raise
        except Exception as error:
            self.report_failure(action, error)
            raise
        self.gather(action, same=same)

    def uninterrupted(self) -> contextlib.AbstractContextManager[object]:
        """Holds back one Ctrl-C until the block ends, so that no rank leaves it half-way."""
        return contextlib.nullcontext() if self.size == 1 else HeldInterrupt()

    def _exchange(self, message: dict[str, Any], via: Transport | None) -> list[Any] | bytes:
        """Each rank's message, or its text if they are all the same."""
        text = json.dumps(message).encode()
        texts = via(text) if via else all_gather_bytes(self.group, text, self._gpu)
        if texts.count(text) == len(texts):
            return text
        return [json.loads(text) if text else {"action": "exchanging rows"} for text in texts]


def _differences(by_rank: list[dict[str, Any]]) -> Iterator[str]:
    for key, first in by_rank[0].items():
        for rank, other in enumerate(same.get(key) for same in by_rank):
            if other != first:
                values = f"rank 0 has {first!s:.300}, rank {rank} has {other!s:.300}"
                yield f"They differ in {key}: {values}."
                break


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
        groups[members] = dist.new_group(
            list(members),
            timeout_of(parent),
            dist.get_backend(parent),
            use_local_synchronization=True,
        )
    return groups[members]
