"""The layer in float64, one token at a time. It shares no code with any unit or activation.

Shapes: T tokens, H hidden size, I expert width, K experts per token.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moe_contracts import Activation, MoEProblem

from . import tolerance
from .decoding import Array, decode, to_float64
from .tolerance import Rounding

_erf = np.vectorize(math.erf, otypes=[np.float64])


def sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z))


def _gelu(g: Array) -> Array:
    return np.asarray(g * (1 + _erf(g / math.sqrt(2))) / 2)


def _gelu_tanh(g: Array) -> Array:
    return np.asarray(g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2)


def activate(activation: Activation, g: Array, u: Array) -> Array:
    """`u` is all ones for an activation that is not gated."""
    a, b, c = activation.constants.alpha, activation.constants.beta, activation.constants.limit
    low, bounded = np.minimum(g, c), np.clip(u, -c, c)
    formulas: dict[str, Callable[[], Array]] = {
        "swiglu": lambda: low * sigmoid(low) * bounded,
        "swiglu_clamp_after": lambda: np.minimum(g * sigmoid(g), c) * bounded,
        "swiglu_bias": lambda: low * sigmoid(a * low) * (bounded + b),
        "situ": lambda: a * np.tanh(g / a) * sigmoid(g) * b * np.tanh(u / b),
        "geglu": lambda: _gelu(g) * u,
        "geglu_tanh": lambda: _gelu_tanh(g) * u,
        "relu2": lambda: np.maximum(g, 0) ** 2,
        "relu": lambda: np.maximum(g, 0),
        "silu": lambda: g * sigmoid(g),
        "gelu": lambda: _gelu(g),
        "identity": lambda: g,
    }
    return formulas[activation.kind.value]()


@dataclass(frozen=True)
class Expectation:
    """The right answer [T, H], and the length of each row's rounding noise [T]."""

    values: Array
    dtype_noise: Array
    quantized_noise: Array

    def __getitem__(self, rows: slice | list[int]) -> "Expectation":
        return Expectation(self.values[rows], self.dtype_noise[rows], self.quantized_noise[rows])

    def mismatch(self, result: Tensor) -> str | None:
        """A sentence on the worst row, if any is beyond its tolerance."""
        if result.shape != self.values.shape:
            return f"the result is {list(result.shape)}, expected {list(self.values.shape)}"
        got = to_float64(result)
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(got - self.values, axis=1)
        rounding = tolerance.DTYPE_MARGIN * self.dtype_noise
        allowed = rounding + tolerance.QUANTIZED_MARGIN * self.quantized_noise
        if (wrong := ~(errors <= allowed)).any():
            row = int(np.argmax(np.where(wrong, np.nan_to_num(errors, nan=np.inf), -1)))
            column = int(np.argmax(np.abs(got[row] - self.values[row])))
            return (
                f"{wrong.sum()} of {len(wrong)} rows are wrong. Row {row} is off by "
                f"{errors[row]:.3g} where {allowed[row]:.3g} is allowed: y[{row}, {column}] is "
                f"{got[row, column]:.6g}, expected {self.values[row, column]:.6g}"
            )
        noisy = np.flatnonzero((self.quantized_noise > 0) & self.values.any(axis=1)).tolist()
        return (
            self[noisy]._batch_mismatch(got[noisy]) if len(noisy) >= tolerance.BATCH_ROWS else None
        )

    def _batch_mismatch(self, got: Array) -> str | None:
        rounding, errors = tolerance.DTYPE_MARGIN * self.dtype_noise, got - self.values
        allowed = rounding + tolerance.BATCH_MARGIN * self.quantized_noise
        if (excess := math.sqrt(np.mean((np.linalg.norm(errors, axis=1) / allowed) ** 2))) > 1:
            return f"the batch's error is {excess:.2f} times what quantization explains"
        along = (errors * self.values).sum(axis=1) / np.linalg.norm(self.values, axis=1)
        allowed = rounding + tolerance.DRIFT_MARGIN * self.quantized_noise
        if abs(np.mean(along / allowed)) > 1:
            gain = (got * self.values).sum() / (self.values**2).sum()
            return f"the batch is {gain:.2f} times the answer: more than quantization explains"
        return None


class _Projection:
    def __init__(self, problem: MoEProblem, expert: Mapping[str, Tensor], name: str) -> None:
        tensors = {key[3:]: t for key, t in expert.items() if key.startswith(name)}
        self.matrix = decode(problem.weight_format.of(name), tensors)
        self.squares = self.matrix**2
        self.bias = to_float64(tensors["bias"]) if problem.bias else 0.0

    def __call__(self, row: Array) -> Array:
        return self.matrix @ row + self.bias

    def noise(self, row: Array, row_noise: Array, result: Array, store: Rounding) -> Array:
        """From the noise of the input, of the weights and of storing the result."""
        per_input = row_noise**2 + store.noise(row) ** 2
        return np.sqrt(self.squares @ per_input + store.noise(result) ** 2)


class Oracle:
    """`read(e)` gives expert e's canonical tensors. An expert is decoded when first chosen."""

    def __init__(self, problem: MoEProblem, read: Callable[[int], Mapping[str, Tensor]]) -> None:
        self._problem = problem
        self._read = read
        self._experts: dict[int, dict[str, _Projection]] = {}
        self._terms = max(problem.hidden_size, problem.intermediate_size)

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        output_dtype: torch.dtype | None = None,
        activation_format: str | None = None,
        fp8_combine: bool = False,
    ) -> Expectation:
        """An id outside [0, E) adds nothing."""
        problem = self._problem
        store = tolerance.dtype_rounding(problem.dtype, self._terms)
        rows, weights = to_float64(x), to_float64(expert_weights)
        values = np.zeros_like(rows)
        dtype_noise, quantized_noise = np.zeros(len(rows)), np.zeros(len(rows))
        for token, ids in enumerate(expert_ids.tolist()):
            # A repeated expert repeats its error. The errors of different experts are unrelated.
            by_expert = np.zeros((problem.num_experts, 2))
            for expert, weight in zip(ids, weights[token], strict=True):
                if not 0 <= expert < problem.num_experts:
                    continue
                row = rows[token]
                if problem.apply_router_weight_on_input:
                    row, weight = row * weight, 1.0
                output, noise = self._expert(expert, row, store, store)
                values[token] += weight * output
                by_expert[expert, 0] += abs(weight) * noise
                if activation_format:
                    operands = tolerance.quantized_rounding(activation_format)
                    _, noise = self._expert(expert, row, operands, Rounding())
                    by_expert[expert, 1] += abs(weight) * noise
                if fp8_combine:
                    sent = tolerance.quantized_rounding("fp8").noise(weight * output)
                    by_expert[expert, 1] += np.linalg.norm(sent)
            dtype_noise[token], quantized_noise[token] = np.linalg.norm(by_expert, axis=0)
            if dtype_noise[token]:
                final = tolerance.dtype_rounding(output_dtype or problem.dtype).noise(values[token])
                dtype_noise[token] = math.hypot(dtype_noise[token], np.linalg.norm(final))
        return Expectation(values, dtype_noise, quantized_noise)

    def _expert(
        self, expert: int, x: Array, operands: Rounding, store: Rounding
    ) -> tuple[Array, float]:
        """Its output, and the noise if the inputs of both products are rounded as `operands`."""
        activation, w = self._problem.activation, self._projections(expert)
        x_noise = operands.noise(x)
        gate = w["w1"](x)
        gate_noise = w["w1"].noise(x, x_noise, gate, store)
        up = w["w3"](x) if "w3" in w else np.ones_like(gate)
        up_noise = w["w3"].noise(x, x_noise, up, store) if "w3" in w else np.zeros_like(gate)

        # Differences in place of derivatives, because clamps and ReLU have corners.
        hidden, gate_high, gate_low, up_high, up_low = activate(
            activation,
            np.stack((gate, gate + gate_noise, gate - gate_noise, gate, gate)),
            np.stack((up, up, up, up + up_noise, up - up_noise)),
        )
        hidden_noise = np.sqrt(
            ((gate_high - hidden) ** 2 + (gate_low - hidden) ** 2) / 2
            + ((up_high - hidden) ** 2 + (up_low - hidden) ** 2) / 2
            + operands.noise(hidden) ** 2
            + (tolerance.fp32_arithmetic(0) * gate * up) ** 2  # 1 + erf and 1 + tanh cancel
        )
        output = w["w2"](hidden)
        return output, float(np.linalg.norm(w["w2"].noise(hidden, hidden_noise, output, store)))

    def _projections(self, expert: int) -> dict[str, _Projection]:
        if expert not in self._experts:
            tensors = self._read(expert)
            names = {key[:2] for key in tensors}
            self._experts[expert] = {n: _Projection(self._problem, tensors, n) for n in names}
        return self._experts[expert]
