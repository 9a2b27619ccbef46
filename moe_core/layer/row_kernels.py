"""Whether a layer's steps round its unit run in Triton's kernels or in plain torch."""

import functools
import logging

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, MoEUnitSetup
from moe_core.resolution.discovery import triton_row_ops, triton_unit
from moe_core.resolution.eligibility import missing_provider
from moe_core.row_ops import TORCH_ROW_OPS, RowOps, as_bytes

_log = logging.getLogger(__name__)


def choose_row_ops(unit: type[MoEImplBase], setup: MoEUnitSetup, should_probe: bool) -> RowOps:
    """Ranks need not agree on it: both give the same bits."""
    env = setup.deployment.env
    if setup.device.type != "cuda" and not env.triton_interpreter:
        return TORCH_ROW_OPS
    if unit is not triton_unit():
        has_triton = (env.sm or 0) >= 80 and not missing_provider(triton_unit(), env)
        # Autograd cannot follow a kernel. And beside another unit, only the probe shows that
        # triton works here: it needs a C compiler, for one.
        if not (has_triton and should_probe) or unit.capabilities.supports_backward:
            return TORCH_ROW_OPS
    return _probed(setup.device) if should_probe else triton_row_ops(setup.device)


@functools.cache
def _probed(device: torch.device) -> RowOps:
    expected = _exercise(TORCH_ROW_OPS, device)
    try:
        ops = triton_row_ops(device)
        for _ in range(2):  # a first call takes another way to the kernel than later ones
            if not all(map(torch.equal, _exercise(ops, device), expected)):
                raise RuntimeError("their results differ from torch's")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _log.warning("Triton's kernels for ids and exchanges are not used on %s: %s", device, error)
        return TORCH_ROW_OPS
    return ops


def _exercise(ops: RowOps, device: torch.device) -> list[Tensor]:
    """The bytes of each step's result, for three experts of which the first has two slots."""
    numbers = torch.arange(48, device=device).view(6, 8)
    rows = (numbers / 7).bfloat16()
    table = [[-1, 0, 3, 1, 2], [0, 1, 3, 4], [1, 2, 1, 1]]
    tensors = [torch.tensor(values, dtype=torch.int32, device=device) for values in table]
    counts = numbers.new_zeros(4)
    ids, weights = ops.clean_routing(numbers % 5 - 1, rows, 3)
    slots = ops.deal_slots(ids, tensors, counts, 1)
    wire = ops.pack([rows, slots, weights], 8)
    results = [wire, counts[None], *ops.unpack(wire, [rows, slots, weights])]
    return [*map(as_bytes, [*results, ops.sum_ranks(rows, 2, torch.bfloat16)])]
