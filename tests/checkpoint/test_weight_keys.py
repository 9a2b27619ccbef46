"""`load_weights` with TensorRT-LLM's keys for quantized experts."""

import pytest
import torch
import torch.nn.functional as F

from moe_core import QuantConfig, SimpleActivation, create_moe
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.checkpoint import tiny, writers
from tests.checkpoint.writers import DIALECTS

E, H, WIDTH = 2, 160, 128
SHAPES = {"w1": (WIDTH, H), "w3": (WIDTH, H), "w2": (H, WIDTH)}
STATIC = {"input_scale": torch.tensor(0.5)}
CASES = {
    "FP8": (QuantConfig("FP8"), DIALECTS["modelopt fp8"].write),
    "FP8_BLOCK_SCALES": (
        QuantConfig("FP8_BLOCK_SCALES"),
        writers.fp8(128, 128, "weight_scale_inv", **STATIC),
    ),
    "MXFP8": (QuantConfig("MXFP8"), DIALECTS["mxfp8"].write),
    "NVFP4": (QuantConfig("W4A16_NVFP4"), writers.nvfp4),
    "MXFP4": (QuantConfig("W4A16_MXFP4"), DIALECTS["modelopt mxfp4"].write),
    "MXFP4 on Hopper": (
        QuantConfig("W4A16_MXFP4"),
        writers.mxfp4(torch.uint8, "weight_scale_inv", writers.e8m0_bytes),
    ),
    "W8A16": (QuantConfig("W8A16"), writers.signed_bytes),
    "W4A8_AWQ": (QuantConfig("W4A8_AWQ", group_size=32, pre_quant_scale=True), writers.row_pairs),
    "W4A8_CUSTOM": (QuantConfig("W4A8_AWQ", group_size=32), writers.column_pairs),
}


def layer(quant_config):
    routing = RenormalizeMoeRoutingMethod(1)
    return create_moe(routing, E, H, WIDTH, torch.float32, override_quant_config=quant_config)


def random_matrices(n, k, seed):
    return 0.2 * torch.randn(E, n, k, generator=torch.Generator().manual_seed(seed))


def per_expert(write):
    weights, decoded = {}, {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        for expert, matrix in enumerate(random_matrices(*shape, seed)):
            stored, decoded[expert, name] = write(matrix)
            weights |= {f"{expert}.{name}.{suffix}": t for suffix, t in stored.items()}
    return weights, decoded


def assert_computes(moe, decoded):
    x = tiny.tokens(3, H)
    for e in range(E):
        expected = (F.silu(x @ decoded[e, "w1"].T) * (x @ decoded[e, "w3"].T)) @ decoded[e, "w2"].T
        y = moe.forward_routed(x, torch.full((3, 1), e), torch.ones(3, 1))
        torch.testing.assert_close(y, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("name", CASES)
def test_per_expert_keys(name):
    quant_config, write = CASES[name]
    weights, decoded = per_expert(write)
    moe = layer(quant_config)
    moe.load_weights([weights])
    assert_computes(moe, decoded)


@pytest.mark.parametrize("gather", [torch.stack, list])
@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK_SCALES", "NVFP4", "MXFP4"])
def test_fused_keys(name, gather):
    quant_config, write = CASES[name]
    weights, decoded = {}, {}
    for key, shape in (("gate_up_proj", (2 * WIDTH, H)), ("down_proj", (H, WIDTH))):
        written = [write(matrix) for matrix in random_matrices(*shape, seed=0)]
        for suffix in written[0][0]:
            own = key if suffix == "weight" else f"{key}_{suffix.removesuffix('_inv')}"
            weights[own] = gather([stored[suffix].t() for stored, _ in written])
        names = ("w2",) if key == "down_proj" else ("w1", "w3")
        for expert, (_, values) in enumerate(written):
            parts = zip(names, values.chunk(len(names)), strict=True)
            decoded |= {(expert, projection): part for projection, part in parts}
    moe = layer(quant_config)
    moe.load_weights(weights)
    assert_computes(moe, decoded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("1.w3.weight_scale"), r"1\.w3\.weight.*missing weight_scale"),
        (lambda w: [w.pop(f"1.w2.{s}") for s in ("weight", "weight_scale")], r"missing 1\.w2"),
        (lambda w: w.update({"1.w3.extra": torch.ones(1)}), r"1\.w3\.extra is unexpected"),
        (lambda w: w.update({"2.w1.weight": w["1.w1.weight"]}), r"2\.w1\.weight is unexpected"),
        (lambda w: w.update({"1.w1.bias": torch.ones(WIDTH)}), r"1\.w1\.bias is unexpected"),
        (lambda w: w.update({"1.w2.weight": w["1.w2.weight"].T}), r"1\.w2\.weight is torch.int8"),
        (lambda w: w.update({"1.w2.pre_quant_scale": torch.ones(WIDTH)}), "pre_quant_scale=True"),
    ],
)
def test_a_bad_tensor_is_named_and_the_weights_stay(change, message):
    weights, decoded = per_expert(writers.signed_bytes)
    moe = layer(QuantConfig("W8A16"))
    moe.load_weights(weights)
    weights["0.w1.weight_scale"] = weights["0.w1.weight_scale"] * 2
    change(weights)
    with pytest.raises(ValueError, match=message):
        moe.load_weights(weights)
    assert_computes(moe, decoded)


def test_scales_for_each_row_may_be_flat():
    weights, decoded = per_expert(DIALECTS["modelopt fp8 channel"].write)
    moe = layer(QuantConfig("FP8_PER_CHANNEL_PER_TOKEN"))
    moe.load_weights(weights)
    assert_computes(moe, decoded)


def test_fused_quantized_experts_without_a_gate():
    options = {"activation": SimpleActivation("relu"), "override_quant_config": QuantConfig("FP8")}
    moe = create_moe(RenormalizeMoeRoutingMethod(1), E, H, H, torch.float32, **options)
    identity = torch.eye(H).expand(E, H, H).to(torch.float8_e4m3fn)
    weights = {"gate_up_proj": identity, "gate_up_proj_weight_scale": torch.tensor([2.0, 3.0])}
    moe.load_weights(weights | {"down_proj": identity, "down_proj_weight_scale": torch.tensor(5.0)})
    x = tiny.tokens(3, H)
    y = moe.forward_routed(x, torch.ones(3, 1, dtype=torch.int32), torch.ones(3, 1))
    torch.testing.assert_close(y, 15 * x.relu())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down_proj": None}, r"missing 0\.w2\.weight \(down_proj\)"),
        ({"down_proj": torch.ones(E, H, WIDTH)}, "down_proj is torch.float32"),
        ({"down_proj": torch.ones(E + 1, WIDTH, H)}, "down_proj has shape.*2 experts"),
        ({"down_proj": []}, "down_proj must have one shape"),
        ({"down_proj.bias": torch.zeros(E, H)}, r"down_proj\.bias is unexpected"),
        ({"0.w2.weight": torch.ones(H, WIDTH)}, "w2 of expert 0 once more"),
        ({"gate.weight": torch.ones(E, H)}, r"gate\.weight is unexpected"),
    ],
)
def test_a_bad_unquantized_fused_tensor_is_named(change, message):
    weights = {"gate_up_proj": torch.ones(E, H, 2 * WIDTH), "down_proj": torch.ones(E, WIDTH, H)}
    with pytest.raises(ValueError, match=message):
        layer(None).load_weights({k: t for k, t in (weights | change).items() if t is not None})
