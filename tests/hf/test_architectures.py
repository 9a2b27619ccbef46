"""Every architecture of the installed transformers that has experts, against its eager self."""

import copy

import pytest
import torch

from moe_core import ConfigurableMoE, ModelConfig, QuantConfig
from moe_core.config.quant import QUANTIZE_FORMATS
from moe_core.hf import convert, load_model
from tests.hf import architectures
from tests.hf.architectures import WITH_INTERFACE, WITHOUT_INTERFACE, output

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
INT4 = QUANTIZE_FORMATS["int4"]


def experts_of(model):
    modules = model.named_modules()
    return {path: m for path, m in modules if "down_proj" in m._parameters and "shared" not in path}


def layers_of(model):
    return {path: m.layer for path, m in experts_of(model).items()}


def assert_equals_eager(model, reference):
    assert all(isinstance(layer, ConfigurableMoE) for layer in layers_of(model).values())
    assert model.num_parameters() == reference.num_parameters()
    torch.testing.assert_close(output(model), output(reference), **CLOSE)
    # Text alone does not reach a tower's experts.
    for path, theirs in experts_of(reference).items():
        if "has_gate" in vars(theirs):
            problem = model.get_submodule(path).layer.problem
            generator = torch.Generator().manual_seed(0)
            x = torch.randn(7, problem.hidden_size, generator=generator)
            weights, ids = torch.rand(7, problem.num_experts, generator=generator).topk(2)
            found = model.get_submodule(path)(x, ids, weights)
            torch.testing.assert_close(found, theirs(x, ids, weights), **CLOSE)


def with_dequantized_experts(reference, quantized):
    """The eager model, with the values that the packed int4 codes stand for."""
    reference = copy.deepcopy(reference)
    for path, layer in layers_of(quantized).items():
        experts, state = reference.get_submodule(path), layer.state_dict()
        flags = {"is_transposed": True, "is_concatenated": True} | vars(experts)  # Llama4 has none
        first = experts._parameters.get("gate_up_proj", experts._parameters.get("up_proj"))
        first, down = (t.mT if flags["is_transposed"] else t for t in (first, experts.down_proj))
        halves = first.chunk(2, 1) if flags["is_concatenated"] else (first[:, ::2], first[:, 1::2])
        views = (
            dict(zip(("w1", "w3"), halves, strict=True))
            if "0.w3.weight_codes" in state
            else {"w1": first}
        )
        for name, view in (views | {"w2": down}).items():
            for expert, matrix in enumerate(view):
                codes, scale = (state[f"{expert}.{name}.weight_{s}"] for s in ("codes", "scale"))
                levels = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(1).float() - 8
                values = levels * scale.float().repeat_interleave(32, dim=1)
                assert 0 < (values - matrix).norm() < 0.12 * matrix.norm()
                matrix.copy_(values)
    return reference


def test_the_search_finds_them():
    assert len(WITH_INTERFACE) >= 74
    assert {"mixtral", "llama4", "lfm2_moe"} <= set(WITH_INTERFACE)
    assert {"dbrx", "jetmoe", "switch_transformers"} <= set(WITHOUT_INTERFACE)


@pytest.mark.parametrize("architecture", WITH_INTERFACE)
def test_it_equals_eager_converted_loaded_quantized_and_saved(architecture, tmp_path):
    reference = architectures.build(architecture)
    assert experts_of(reference)
    reference.save_pretrained(tmp_path / "fp32")
    assert_equals_eager(convert(copy.deepcopy(reference)), reference)
    assert_equals_eager(load_model(tmp_path / "fp32"), reference)

    config = ModelConfig(quant_config=QuantConfig(weight_format=INT4))
    converted, loaded = (
        convert(copy.deepcopy(reference), config),
        load_model(tmp_path / "fp32", quantize="int4"),
    )
    dequantized = with_dequantized_experts(reference, loaded)
    assert_equals_eager(converted, dequantized)
    assert_equals_eager(loaded, dequantized)

    loaded.save_pretrained(tmp_path / "int4")
    reopened = load_model(tmp_path / "int4")
    assert {layer.problem.weight_format for layer in layers_of(reopened).values()} == {INT4}
    assert torch.equal(output(reopened), output(loaded))
    assert output(load_model(tmp_path / "int4", torch.bfloat16)).isfinite().all()


@pytest.mark.parametrize("architecture", WITHOUT_INTERFACE)
def test_the_others_are_told_why_not(architecture, tmp_path):
    model = architectures.build(architecture)
    model.save_pretrained(tmp_path)
    for call in (lambda: convert(model), lambda: load_model(tmp_path)):
        with pytest.raises(
            ValueError, match=r"has experts, but .* does not use transformers' experts"
        ):
            call()
