"""Seeded canonical weights. Codes and scales are drawn directly; no quantizer is involved.

Every scale differs between blocks, projections and experts, so reading the wrong one shows.
"""

import functools
import math
from typing import Literal

import torch
from torch import Tensor

from moe_contracts import BlockIntFormat, IntFormat, MoEProblem, TensorSpec

from .oracle import Oracle

# "plain" is for units that refuse other weights on loading: each scale is a positive power of two,
# and all experts and projections share their whole-tensor scales.
Style = Literal["varied", "plain", "exact"]

_FP8_MAX, _FP4_MAX, _FP4_RMS = 448.0, 6.0, 2.93
_FP8_CODE_SIZES = (150.0, 4.0, 0.01)  # saturated, ordinary, subnormal


class Experts:
    """A layer's weights, made one expert at a time, and the oracle for them."""

    def __init__(self, problem: MoEProblem, seed: int, magnitude: int, style: Style) -> None:
        self._problem, self._seed, self._magnitude, self._style = problem, seed, magnitude, style
        self._made: dict[int, dict[str, Tensor]] = {}
        self.oracle = Oracle(problem, self._tensors)

    def read(self, expert: int) -> dict[str, Tensor]:
        """Copies, so that a unit which writes to them cannot move the oracle too."""
        return {key: tensor.clone() for key, tensor in self._tensors(expert).items()}

    def by_key(self) -> dict[str, Tensor]:
        """What `load_weights` takes."""
        experts = range(self._problem.num_experts)
        return {f"{e}.{key}": tensor for e in experts for key, tensor in self.read(e).items()}

    def _tensors(self, expert: int) -> dict[str, Tensor]:
        if expert not in self._made:
            generator = torch.Generator().manual_seed(self._seed * 100_003 + expert)
            projections = self._problem.projections(self._problem.intermediate_size)
            self._made[expert] = {}
            for index, (name, (n, k)) in enumerate(projections.items()):
                tensors = self._problem.canonical_tensors(name)
                specs = {suffix: tensor.spec(n, k) for suffix, tensor in tensors.items()}
                draw = _Draw(self._problem, specs, k, generator, self._style == "plain")
                if self._style == "exact":
                    drawn = draw.exact(name)
                else:
                    drawn = draw.projection(name, expert + index, self._input_bound(name))
                for suffix, spec in specs.items():
                    self._made[expert][f"{name}.{suffix}"] = drawn[suffix].to(spec.dtype)
        return self._made[expert]

    def _input_bound(self, projection: str) -> float:
        """What calibration would find, with room to spare."""
        return 256.0 * self._magnitude**2 if projection == "w2" else 16.0 * self._magnitude


experts_for = functools.lru_cache(maxsize=4)(Experts)


class _Draw:
    """The tensors of one projection whose outputs are about as large as its inputs."""

    def __init__(
        self,
        problem: MoEProblem,
        specs: dict[str, TensorSpec],
        inputs: int,
        generator: torch.Generator,
        plain: bool,
    ) -> None:
        self._problem, self._specs, self._inputs = problem, specs, inputs
        self._generator, self._plain = generator, plain

    def projection(self, name: str, turn: int, input_bound: float) -> dict[str, Tensor]:
        weight_format, size = self._problem.weight_format.of(name), self._inputs**-0.5
        turn = 0 if self._plain else turn
        if isinstance(weight_format, IntFormat):
            drawn = self._integers(weight_format, size)
        elif isinstance(weight_format, BlockIntFormat):
            drawn = self._block_integers(weight_format, size)
        elif weight_format.name == "unquantized":
            drawn = {"weight": self._normal("weight") * size}
        elif weight_format.name == "mxfp4":
            scale = self._scales("weight_scale", size / _FP4_RMS)
            drawn = {"weight": self._below(256, "weight"), "weight_scale": _e8m0(scale)}
        elif weight_format.name == "nvfp4":
            block_size = (200.0, 20.0, 2.0)[turn % 3]
            drawn = {
                "weight": self._below(256, "weight"),
                "weight_scale": self._scales("weight_scale", block_size),
                "weight_scale_2": self._scales("weight_scale_2", size / _FP4_RMS / block_size),
            }
        else:
            code_size = _FP8_CODE_SIZES[turn % 3]
            suffix = "weight_scale_inv" if weight_format.name == "fp8_block" else "weight_scale"
            scale = self._scales(suffix, size / code_size)
            drawn = {
                "weight": (self._normal("weight") * code_size).clamp(-_FP8_MAX, _FP8_MAX),
                suffix: _e8m0(scale) if weight_format.name == "mxfp8" else scale,
            }
        if "input_scale" in self._specs:
            drawn["input_scale"] = self._input_scale(input_bound)
        if "bias" in self._specs:
            drawn["bias"] = self._normal("bias") / 2
        return drawn

    def exact(self, name: str) -> dict[str, Tensor]:
        """Small integers, for inputs in {-1, 0, 1} whose first column is 1.

        A gate is 0 or 64, where every sigmoid is exactly 1, so nothing has to be rounded.
        """
        rows, inputs = self._specs["weight"].shape
        chosen = torch.randint(inputs, (rows, 8), generator=self._generator)
        signs = torch.randint(2, (rows, 8), generator=self._generator) * 2.0 - 1
        weight = torch.zeros(rows, inputs).scatter_(1, chosen, signs)
        bias = torch.randint(-3, 4, (rows,), generator=self._generator).float()
        if name == "w1":
            weight, bias = torch.zeros_like(weight), torch.zeros_like(bias)
            weight[:, 0] = 64 * (torch.rand(rows, generator=self._generator) < 0.8)
        return {"weight": weight / 64 if name == "w2" else weight, "bias": bias}

    def _integers(self, weight_format: IntFormat, size: float) -> dict[str, Tensor]:
        levels = 2**weight_format.bits
        drawn = {
            "weight_codes": self._below(256, "weight_codes"),
            "weight_scale": self._scales("weight_scale", size / (levels / math.sqrt(12))),
        }
        if not self._plain:  # symmetric quantizers that use the lowest code write negative scales
            drawn["weight_scale"] *= 1 - 2 * self._below(2, "weight_scale")
        if "weight_zero" in self._specs:
            drawn["weight_zero"] = self._below(levels, "weight_zero")
        if "input_order" in self._specs:
            drawn["input_order"] = torch.randperm(self._inputs, generator=self._generator)
        if "pre_quant_scale" in self._specs:
            drawn["pre_quant_scale"] = self._scales("pre_quant_scale", 1.0)
        return drawn

    def _block_integers(self, weight_format: BlockIntFormat, size: float) -> dict[str, Tensor]:
        levels = torch.tensor(weight_format.levels, dtype=torch.float32)
        size /= 1 + weight_format.has_offset  # the two terms share it
        step = size / float(levels.square().mean().sqrt())
        drawn: dict[str, Tensor] = {
            s: self._below(256, s) for s in ("weight_codes", "weight_high") if s in self._specs
        }
        for term, typical in (("scale", step), ("offset", size)):
            coarse, fine = f"weight_{term}", f"weight_sub{term}"
            if fine in self._specs:
                drawn[fine], typical = self._below(256, fine) - 128, typical / 74
            if coarse in self._specs:
                drawn[coarse] = self._scales(coarse, typical) * (1 - 2 * self._below(2, coarse))
        return drawn

    def _input_scale(self, bound: float) -> Tensor:
        if self._problem.activation_format == "int8":
            return torch.zeros(())  # dynamic: a static scale with headroom is too coarse for int8
        is_fp4 = self._problem.activation_format == "nvfp4"
        return self._scales("input_scale", 2 * bound / (_FP8_MAX * (_FP4_MAX if is_fp4 else 1)))

    def _scales(self, suffix: str, size: float) -> Tensor:
        shape = self._specs[suffix].shape
        octaves = 1.5 * torch.rand(shape, generator=self._generator) - 0.9
        if self._plain:
            return (math.log2(size) + octaves * bool(shape)).round().exp2()
        return size * octaves.exp2()

    def _normal(self, suffix: str) -> Tensor:
        return torch.randn(self._specs[suffix].shape, generator=self._generator)

    def _below(self, limit: int, suffix: str) -> Tensor:
        return torch.randint(limit, self._specs[suffix].shape, generator=self._generator)


def _e8m0(scale: Tensor) -> Tensor:
    return scale.log2().round() + 127
