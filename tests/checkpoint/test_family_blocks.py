"""Families' blocks: against transformers where it has them, and else one token at a time."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from moe_core.checkpoint import load_moe_block
from moe_core.checkpoint.families import UnknownFamilyError
from tests.checkpoint import tiny
from tests.checkpoint.tiny import describe_model

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
X = tiny.tokens(2, 12, 32)


def assert_blocks_equal(folder, reference):
    layers = tiny.decoder_layers(reference)
    has_experts = [any(".experts." in key for key in layer.state_dict()) for layer in layers]
    indices = describe_model(folder).layer_indices
    assert list(indices) == [i for i, flag in enumerate(has_experts) if flag]
    for i in indices:
        expected = tiny.block_output(reference, i, X)
        torch.testing.assert_close(load_moe_block(folder, i)(X), expected, **CLOSE)


@pytest.mark.parametrize("case", tiny.BLOCK_CASES)
def test_a_block_equals_that_of_transformers(case, tmp_path):
    reference = tiny.build(case)
    for name, original_layout in (("released", True), ("in memory", False)):
        reference.save_pretrained(tmp_path / name, save_original_format=original_layout)
        assert_blocks_equal(tmp_path / name, reference)


_STEP = {"moe_intermediate_size": 16, "share_expert_dim": 24, "num_hidden_layers": 3}
_STEP |= {"moe_router_scaling_factor": 1.7, "swiglu_limits": [0, 0, 0.7, 0]}
_STEP |= {"swiglu_limits_shared": [0, 0.5, 0.9, 0]}
# A release's own model_type and keys, which transformers does not save.
RELEASED = {
    "ernie4_5_vl_moe": {
        "model_type": "ernie4_5_moe_vl",
        "moe_num_experts": [8, 8],
        "moe_intermediate_size": [16, 8],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [2, 1],
        "moe_k": 3,
    },
    "minimax_m3_vl": tiny.BLOCK_CASES["minimax_m3_vl"]["text_config"]
    | {"model_type": "minimax_m3", "hidden_act": "swigluoai"},
    "step3p7": _STEP
    | {"model_type": "step3p5", "moe_num_experts": 8, "moe_top_k": 3, "moe_layers_enum": "1,2"},
    "step3p7+flat": _STEP
    | {"model_type": "step3p7", "num_experts": 8, "num_experts_per_tok": 3}
    | {"first_k_dense_replace": 1},
}


@pytest.mark.parametrize("case", RELEASED)
def test_a_config_may_be_spelled_as_its_publisher_does(case, tmp_path):
    reference = tiny.build(case.partition("+")[0])
    reference.save_pretrained(tmp_path)
    config = {"hidden_size": 32, "num_hidden_layers": 2} | RELEASED[case]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_blocks_equal(tmp_path, reference)


def random_block(folder, config, block, shapes):
    """Saves layer 1 of a model, and returns its block's tensors."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()
    }
    save_file({f"{block}.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def mlp_shapes(owner, names, hidden, width):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {f"{owner}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def mlp(tensors, owner, names, x, activation):
    gate, up, down = (tensors[f"{owner}.{name}.weight"] for name in names)
    return down @ activation(gate @ x, up @ x)


PROJECTIONS, W132 = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
SIZES = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "hidden_size": 32, "num_experts": 8}
SIZES |= {"moe_intermediate_size": 16, "num_shared_experts": 2}


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("generation", [1, 2])
def test_ling_token_by_token(generation, top_k, tmp_path):
    config = SIZES | {"model_type": "bailing_moe", "num_experts_per_tok": top_k}
    config["norm_topk_prob"] = True
    shapes = {"gate.weight": (8, 32), **mlp_shapes("shared_experts", PROJECTIONS, 32, 32)}
    for expert in range(8):
        shapes |= mlp_shapes(f"experts.{expert}", PROJECTIONS, 32, 16)
    if generation == 2:
        config |= {"score_function": "sigmoid", "routed_scaling_factor": 2.5}
        config |= {"n_group": 2, "topk_group": 1}
        shapes["gate.expert_bias"] = (8,)
    tensors = random_block(tmp_path, config, "model.layers.1.mlp", shapes)

    def expert(owner, x):
        return mlp(tensors, owner, PROJECTIONS, x, lambda gate, up: F.silu(gate) * up)

    def by_hand(x):
        logits = tensors["gate.weight"] @ x
        scores = logits.softmax(0) if generation == 1 else logits.sigmoid()
        keys, candidates = (scores + tensors.get("gate.expert_bias", 0)).tolist(), range(8)
        if generation == 2:
            groups = (range(4), range(4, 8))
            candidates = max(groups, key=lambda group: sum(sorted(keys[e] for e in group)[-2:]))
        chosen = sorted(candidates, key=keys.__getitem__)[-top_k:]
        total = scores[chosen].sum() if top_k > 1 else 1
        routed = sum(scores[e] / total * expert(f"experts.{e}", x) for e in chosen)
        return config.get("routed_scaling_factor", 1) * routed + expert("shared_experts", x)

    expected = torch.stack([by_hand(x) for x in X[0]])
    torch.testing.assert_close(load_moe_block(tmp_path, 1)(X[0]), expected, **CLOSE)


def test_kimi_k3_token_by_token(tmp_path):
    text = SIZES | {"model_type": "kimi_linear", "num_experts_per_token": 3, "hidden_act": "situ"}
    text |= {"activation_situ_beta": 0.8, "activation_situ_linear_beta": 1.5, "rms_norm_eps": 0.01}
    text |= {"routed_expert_hidden_size": 24, "latent_moe_use_norm": True}
    text |= {"moe_renormalize": True, "routed_scaling_factor": 1.0}
    shapes = {"gate.weight": (8, 32), "gate.e_score_correction_bias": (8,)}
    shapes |= {"routed_expert_down_proj.weight": (24, 32), "routed_expert_norm.weight": (24,)}
    shapes |= {"routed_expert_up_proj.weight": (32, 24)}
    shapes |= mlp_shapes("shared_experts", PROJECTIONS, 32, 32)
    for expert in range(8):
        shapes |= mlp_shapes(f"experts.{expert}", W132, 24, 16)
    config = {"model_type": "kimi_k3", "text_config": text}
    block = "language_model.model.layers.1.block_sparse_moe"
    tensors = random_block(tmp_path, config, block, shapes)

    def situ(gate, up):
        return 0.8 * (gate / 0.8).tanh() * gate.sigmoid() * 1.5 * (up / 1.5).tanh()

    def by_hand(x):
        scores = (tensors["gate.weight"] @ x).sigmoid()
        chosen = (scores + tensors["gate.e_score_correction_bias"]).argsort()[-3:].tolist()
        latent = tensors["routed_expert_down_proj.weight"] @ x
        y = sum(scores[e] * mlp(tensors, f"experts.{e}", W132, latent, situ) for e in chosen)
        y = y / scores[chosen].sum()
        y = tensors["routed_expert_norm.weight"] * y / (y.square().mean() + 0.01).sqrt()
        shared = mlp(tensors, "shared_experts", PROJECTIONS, x, situ)
        return tensors["routed_expert_up_proj.weight"] @ y + shared

    expected = torch.stack([by_hand(x) for x in X[0]])
    torch.testing.assert_close(load_moe_block(tmp_path, 1)(X[0]), expected, **CLOSE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel", "num_experts": 8}, r"no known MoE family.*hf\.load_model"),
        ({"model_type": "dbrx", "ffn_config": {"moe_num_experts": 16}}, "no known MoE family"),
        ({"model_type": "switch_transformers", "num_experts": 8}, "has a capacity and drops"),
        ({"model_type": "llama", "moe": None}, "this llama model has no experts"),
    ],
)
def test_a_model_without_a_family_gets_the_true_cause(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnknownFamilyError, match=message):
        describe_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "kimi_linear", "num_experts_per_token": 3}, "3 contradicts"),
        (
            {"model_type": "kimi_linear", "moe_router_activation_func": "softmax"},
            "'softmax' is not",
        ),
        ({"model_type": "step3p7", "swiglu_limits": [7]}, "no entry for layer 1"),
        ({"model_type": "step3p7", "moe_layers_enum": "1-3"}, "must list layers"),
        ({"model_type": "step3p7", "norm_expert_weight": False}, "norm_expert_weight"),
        (
            {"model_type": "bailing_moe", "score_function": "sigmoid", "norm_topk_prob": False},
            "norm_topk_prob = false",
        ),
    ],
)
def test_an_option_that_would_be_misread_is_refused(change, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"num_experts_per_tok": 2} | change))
    with pytest.raises(ValueError, match=message):
        describe_model(tmp_path).routing_method()
