"""Rule 10: gradients and adapters, on the unit's own products or on the framework's."""

from collections.abc import Iterator

import numpy as np
import torch

from moe_contracts import projection_tensors
from moe_core.layer.module import forward_with_own_adapters

from .. import tolerance
from ..adapters import Adapters
from ..case import Case
from ..decoding import Array, decode, to_float64
from ..inputs import Batch
from ..slopes import Slopes
from ..subject import Subject
from ..trial import Broken, Refused, Trial, check, require


def _backward_cases(subject: Subject) -> Iterator[Case]:
    yield from subject.biased(subject.each_dtype[:2] + subject.each_kernel, tokens=5)


@check("backward", _backward_cases)
def _backward(trial: Trial) -> None:
    """rule 10: a backward pass gives the gradients of x and of the routing weights"""
    batch = trial.batch
    x, ids, weights = batch.on(trial.device)
    with torch.enable_grad():
        result = trial.layer.forward_routed(x.requires_grad_(), ids, weights.requires_grad_())
    trial.verify(result, trial.expected, "with autograd on")
    require(
        result.requires_grad, "the result is cut off from autograd, so a gradient would be lost"
    )
    slopes = Slopes(trial.case, [batch.x, batch.weights])
    result.backward(slopes.upstream.to(trial.device))
    if x.grad is None or weights.grad is None:
        raise Broken("x or the routing weights got no gradient")
    right = slopes.expected(lambda x, weights: trial.expect(Batch(x, batch.ids, weights)))
    slopes.verify([x.grad, weights.grad], [*range(len(x))], right)


def _product_cases(subject: Subject) -> list[Case]:
    cases = subject.each_kernel if subject.is_small else subject.each_format
    return subject.biased(subject.each_dtype + cases)


def _noise(case: Case, row: Array, matrix: Array, bias: Array | int) -> float:
    """Of rounding the row, the weights and the result once each."""
    own = tolerance.dtype_rounding(case.problem.dtype, len(row))
    per_input = 2 * own.noise(row) ** 2
    if case.activation_format:
        per_input += tolerance.quantized_rounding(case.activation_format).noise(row) ** 2
    return float(np.sqrt((per_input @ matrix**2 + own.noise(row @ matrix + bias) ** 2).sum()))


@check("products", _product_cases)
def _products(trial: Trial) -> None:
    """bind_products: rows times their slots' matrices, as they are and transposed"""
    if (multiply := trial.layer.backend.bind_products()) is None:
        raise Refused("it leaves the products to the framework")
    problem, generator = trial.problem, torch.Generator().manual_seed(trial.case.seed)
    counts = {problem.num_experts - 1: 3, 0: 1 if trial.subject.is_small else 131}
    experts = trial.load(trial.layer, seed_offset=1)  # after binding
    for name in problem.projections(problem.intermediate_size):
        own = [projection_tensors(experts.read(slot), name) for slot in counts]
        matrices = [decode(problem.weight_format.of(name), tensors) for tensors in own]
        for transposed, dtype in ((False, problem.dtype), (True, torch.float32)) + (
            ((False, torch.float32), (True, problem.dtype)) if name == "w2" else ()
        ):
            parts, right, noise = [], [], []
            for count, matrix, tensors in zip(counts.values(), matrices, own, strict=True):
                matrix = matrix if transposed else matrix.T
                parts.append(torch.randn(count, len(matrix), generator=generator).to(dtype))
                bias = to_float64(tensors["bias"]) if problem.bias and not transposed else 0
                right.append(to_float64(parts[-1]) @ matrix + bias)
                noise += [_noise(trial.case, row, matrix, bias) for row in to_float64(parts[-1])]
            found = multiply(name, torch.cat(parts).to(trial.device), counts, transposed)
            expected, what = np.concatenate(right), f"{name}{', transposed' * transposed}"
            fits = (found.dtype, found.shape) == (torch.float32, expected.shape)
            require(fits, f"{what}: the result is {found.dtype} {list(found.shape)}")
            errors = np.linalg.norm(to_float64(found) - expected, axis=1)
            is_right = errors <= tolerance.DTYPE_MARGIN * np.array(noise)
            require(is_right.all(), f"{what}: {(~is_right).sum()} rows are wrong")


@check("adapters", lambda subject: subject.biased(subject.each_kernel, tokens=7, ids="holes"))
def _adapters(trial: Trial) -> None:
    """each token's result is that of its own adapter, merged into the weights"""
    adapters, routed = Adapters(trial, trial.experts), trial.batch.on(trial.device)
    result = forward_with_own_adapters(trial.layer, adapters.factors, adapters.ids, *routed)
    trial.verify(result, adapters.expect(trial.batch), "with adapters")


CHECKS = (_backward, _products, _adapters)
