"""The products of a backward pass, and adapters, in every format and on every path."""

import pytest
import torch

from moe_backends.cpu import binding, training
from moe_contracts import MoEAdapters, MoELoraFactors, UnquantizedFormat, projection_tensors
from tests.cpu.cases import call, every_tile_height, random_layer, worst_row_error
from tests.cpu.test_products import (
    DTYPES,
    FP32_ERROR,
    INTEGER_CASES,
    PATHS,
    WEIGHT_ONLY_CASES,
    case_id,
)

COUNTS = {2: 1, 0: 205, 1: 7}
PLAIN = [(UnquantizedFormat(), *shape) for shape in ((1, 1), (33, 17), (1063, 150))]


def on(path, layer):
    return binding.PackedExperts(layer.unit.setup, layer.unit.weights, path), layer.unit.setup


@pytest.mark.parametrize(
    ("weight_format", "h", "i"), PLAIN + INTEGER_CASES + WEIGHT_ONLY_CASES, ids=case_id
)
def test_grouped_products(weight_format, h, i):
    for dtype in DTYPES if weight_format.name == "unquantized" else DTYPES[:2]:
        layer = random_layer(h, i, dtype, 3, weight_format=weight_format, bias=True)
        for name, (n, k) in layer.problem.projections(i).items():
            own = [projection_tensors(layer.experts[slot], name) for slot in COUNTS]
            matrices = [weight_format.of(name).dequantize(t).double() for t in own]
            x, dy = (torch.randn(213, size).to(dtype) for size in (k, n))
            xs, dys = (t.double().split([*COUNTS.values()]) for t in (x, dy))
            y = torch.cat([r @ m.T + t["bias"] for r, m, t in zip(xs, matrices, own, strict=True)])
            dx = torch.cat([rows @ m for rows, m in zip(dys, matrices, strict=True)])
            for path in PATHS:
                multiply = training.bind_products(*on(path, layer))
                for rows in (x, x.float()):
                    assert (multiply(name, rows, COUNTS, False) - y).norm() < FP32_ERROR * y.norm()
                # A weight that is rounded to bf16 moves by at most 2^-8 of itself.
                is_rounded = dtype == torch.bfloat16 and weight_format.name != "unquantized"
                error = worst_row_error(multiply(name, dy, COUNTS, True), dx)
                assert error < (2**-8 if is_rounded else FP32_ERROR), (name, dtype, path)


@pytest.mark.parametrize(
    ("weight_format", "h", "i"), PLAIN[1:] + INTEGER_CASES + WEIGHT_ONLY_CASES, ids=case_id
)
def test_the_whole_backward_pass(weight_format, h, i):
    for dtype, tolerance in ((torch.float32, FP32_ERROR), (torch.bfloat16, 2**-7)):
        layer = random_layer(h, i, dtype, weight_format=weight_format, bias=True)
        ctx = every_tile_height(layer.problem)
        dy, leaves = (
            torch.randn_like(ctx.x),
            [t.double().requires_grad_() for t in (ctx.x, ctx.weights)],
        )
        y = layer.expected(call(leaves[0], ctx.slot_ids, leaves[1]))
        expected = torch.autograd.grad(y, leaves, dy.double())
        for path in PATHS:
            found = training.run_backward(on(path, layer)[0], ctx, dy)
            assert (found is None) == bool(
                {"int_input_order", "int_pre_quant_scale"} & weight_format.features
            )
            for ours, theirs in zip(found or (), expected, strict=False):
                assert (ours - theirs).norm() < tolerance * theirs.norm(), (dtype, path)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 66])
def test_adapters_with_any_strides(dtype, tokens):
    layer = random_layer(83, 150, bias=True)
    shapes, entries = layer.problem.projections(150), [*range(9, 0, -1)]
    factors = {
        name: MoELoraFactors(
            (torch.randn(10, 11, k) / k).to(dtype),
            torch.randn(n, 11, 10).to(dtype).permute(2, 1, 0),
            0.7,
        )
        for name, (n, k) in shapes.items()
    }
    ctx = every_tile_height(layer.problem)
    ctx = call(ctx.x[:tokens], ctx.slot_ids[:tokens], ctx.weights[:tokens])
    ids = (torch.arange(tokens, dtype=torch.int32) + 2) % 3 - 1
    expected = layer.expected(ctx)
    for expert, entry in zip(layer.experts, entries, strict=True):
        for name, f in factors.items():
            expert[f"{name}.weight"] = expert[f"{name}.weight"].addmm(
                f.b[entry].T.float(), f.a[entry].float(), alpha=0.7
            )
    expected[ids == 1] = layer.expected(ctx)[ids == 1]
    adapters = MoEAdapters(factors=[{}, factors], ids=ids, entries=entries)
    for path in PATHS:
        found = training.run_with_adapters(*on(path, layer), ctx, adapters)
        assert worst_row_error(found, expected) < FP32_ERROR, path
