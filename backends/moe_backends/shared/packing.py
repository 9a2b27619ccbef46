"""A provider's weight layout, written as data, and the quant method that follows it both ways.

An expert is padded with zeros to the kernel's tiles, then stacked and rearranged. Tensors that
`stored` does not name are kept unchanged, so `unpack` is exact even if `derive` loses precision.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import (
    MoEDeployment,
    MoEProblem,
    MoEQuantMethod,
    MoERunContext,
    MoEUnitSetup,
    TensorSpec,
)

from .rearrange import Step, apply_steps, undo_steps

Tensors = Mapping[str, Tensor]
_ROW_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Stored:
    """The canonical tensors under `keys`, stacked by rows and then put through `steps`."""

    keys: tuple[str, ...]
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Packing:
    hidden_multiple: int
    width_multiple: int
    min_width: int = 0
    stored: Mapping[str, Stored] = field(default_factory=dict)
    # Further tensors, from one padded expert. It also runs on the meta device, for the shapes.
    derive: Callable[[Tensors], Tensors] = lambda expert: {}
    # Raises ValueError for values that the kernel cannot honour.
    check: Callable[[Tensors], None] = lambda expert: None

    def sizes(self, problem: MoEProblem, deployment: MoEDeployment) -> tuple[int, int]:
        """The hidden size and the expert width that the kernel sees."""
        width = max(deployment.local_intermediate_size, self.min_width)
        return (
            round_up(problem.hidden_size, self.hidden_multiple),
            round_up(width, self.width_multiple),
        )


class PackedQuantMethod(MoEQuantMethod):
    def __init__(self, setup: MoEUnitSetup, packing: Packing) -> None:
        super().__init__(setup)
        self._packing = packing
        self.hidden_size, self.width = packing.sizes(setup.problem, setup.deployment)
        specs = replace(setup.problem, hidden_size=self.hidden_size).canonical_specs(self.width)
        self._padded = {
            key: torch.empty(spec.shape, dtype=spec.dtype, device="meta")
            for key, spec in specs.items()
        }
        used = {key for stored in packing.stored.values() for key in stored.keys}
        self._kept = [key for key in specs if key not in used]

    def layout(self) -> dict[str, TensorSpec]:
        packed = self._arrange(self._padded)
        return {name: TensorSpec(shape=tuple(t.shape), dtype=t.dtype) for name, t in packed.items()}

    def pack(self, canonical: Tensors) -> dict[str, Tensor]:
        self._packing.check(canonical)
        return self._arrange({k: _pad_to(t, self._padded[k].shape) for k, t in canonical.items()})

    def unpack(self, packed: Tensors) -> dict[str, Tensor]:
        padded = {key: packed[key] for key in self._kept}
        for name, stored in self._packing.stored.items():
            stacked = undo_steps(stored.steps, packed[name], stack(self._padded, stored.keys))
            padded.update(zip(stored.keys, stacked.chunk(len(stored.keys)), strict=True))
        return {
            key: padded[key][tuple(map(slice, spec.shape))].contiguous()
            for key, spec in self.setup.canonical_specs.items()
        }

    def pad_rows(self, x: Tensor) -> Tensor:
        """[T, H] rows at the kernel's hidden size, at an address that it can load from."""
        if missing := self.hidden_size - x.shape[1]:
            return F.pad(x, (0, missing))
        return x.clone() if x.data_ptr() % _ROW_ALIGNMENT_BYTES else x

    def trim_rows(self, y: Tensor, ctx: MoERunContext) -> Tensor:
        """The kernel's output without its padding, in the output dtype."""
        return y[:, : self.setup.problem.hidden_size].to(ctx.output_dtype).contiguous()

    def _arrange(self, expert: Tensors) -> dict[str, Tensor]:
        arranged = {
            name: apply_steps(stored.steps, stack(expert, stored.keys))
            for name, stored in self._packing.stored.items()
        }
        return {**arranged, **{k: expert[k] for k in self._kept}, **self._packing.derive(expert)}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def stack(expert: Tensors, keys: tuple[str, ...]) -> Tensor:
    return torch.cat([expert[key] for key in keys])


def gate_up(suffix: str, problem: MoEProblem) -> tuple[str, ...]:
    """The keys of the first GEMM's tensors, with the gate on top."""
    return (f"w1.{suffix}", f"w3.{suffix}") if problem.activation.is_gated else (f"w1.{suffix}",)


def up_gate(suffix: str, problem: MoEProblem) -> tuple[str, ...]:
    return gate_up(suffix, problem)[::-1]


def both_gemms(
    name: str, first: tuple[str, ...], *steps: Step, pairing: Step | None = None
) -> dict[str, Stored]:
    """Store the keys `first` as name + "1", and w2's tensor of the same suffix as name + "2".

    Both go through `steps`. Before those, `pairing` brings each gate row near to its up row.
    """
    suffix = first[0].partition(".")[2]
    return {
        f"{name}1": Stored(first, steps if pairing is None else (pairing, *steps)),
        f"{name}2": Stored((f"w2.{suffix}",), steps),
    }


def weights_and_biases(
    problem: MoEProblem, order: Callable[[str, MoEProblem], tuple[str, ...]]
) -> dict[str, Stored]:
    """Weights and any biases, with no rearranging, in the order of `gate_up` or `up_gate`."""
    stored = both_gemms("weight", order("weight", problem))
    return stored | both_gemms("bias", order("bias", problem)) if problem.bias else stored


def check_finite(expert: Tensors, keys: Iterable[str], unit: str) -> None:
    """For a unit that masks an unchosen expert by multiplying by zero: 0 * NaN is NaN."""
    for key in keys:
        if key in expert and not expert[key].float().isfinite().all():
            raise ValueError(
                f"{key} holds NaN or infinity. {unit} would multiply it into tokens that did not "
                "choose this expert: use another backend for these weights"
            )


def _pad_to(tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape == shape:
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
