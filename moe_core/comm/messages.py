"""Small messages between the hosts of a group's ranks."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .buffers import buffers_of
from .channel import Channel

# Every message starts as a frame of one size: gloo aborts the process if the ranks' sizes differ.
_FRAME_BYTES = 2048
_LENGTH_BYTES = 8


def all_gather_bytes(group: ProcessGroup | None, data: bytes, gpu: torch.device) -> list[bytes]:
    """Each rank's `data`, through the group's shared memory if that is open.

    All its messages take one way, so that ranks which are out of step meet and can say so.
    """
    if group is None:
        return [data]
    channel: Channel | None = buffers_of(group).get(Channel)
    if channel is not None:
        return channel.gather(data)
    framed = len(data).to_bytes(_LENGTH_BYTES) + data
    frames = _all_gather(group, framed, _FRAME_BYTES, gpu)
    ends = [_LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES]) for frame in frames]
    if max(ends) > _FRAME_BYTES:
        frames = _all_gather(group, framed, max(ends), gpu)
    return [frame[_LENGTH_BYTES:end] for frame, end in zip(frames, ends, strict=True)]


def _all_gather(group: ProcessGroup, data: bytes, length: int, gpu: torch.device) -> list[bytes]:
    # As an all-to-all, which takes one hop where gloo's all-gather goes round a ring.
    size = group.size()
    sent = torch.frombuffer(bytearray(data[:length].ljust(length) * size), dtype=torch.uint8)
    if not has_cpu_backend(group):
        sent = sent.to(gpu if gpu.type == "cuda" else "cuda")
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return [row.tobytes() for row in received.cpu().numpy().reshape(size, length)]


def has_cpu_backend(group: ProcessGroup | None) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def timeout_of(group: ProcessGroup) -> timedelta:
    device = torch.device("cpu" if has_cpu_backend(group) else "cuda")
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout
