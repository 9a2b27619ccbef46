import dataclasses

import pytest

from moe_contracts import Fp8BlockFormat, Int4Format, Int8Format, Nvfp4Format
from moe_core import Mapping, ModelConfig, QuantConfig


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, (8, 1)),
        ({"moe_ep_size": 2}, (4, 2)),
        ({"moe_tp_size": 2}, (2, 4)),
        ({"moe_ep_size": 8}, (1, 8)),
    ],
)
def test_moe_sizes_are_derived(sizes, expected):
    mapping = Mapping(8, tp_size=8, **sizes)
    assert (mapping.moe_tp_size, mapping.moe_ep_size) == expected


def test_a_ranks_coordinates():
    m = Mapping(
        16, 13, tp_size=8, pp_size=2, moe_ep_size=2, gpus_per_node=4, enable_attention_dp=True
    )
    assert (m.pp_rank, m.tp_rank, m.moe_tp_rank, m.moe_ep_rank) == (1, 5, 2, 1)
    assert (m.node_rank, m.local_rank, m.dp_size) == (3, 1, 8)
    assert dataclasses.replace(m, rank=2).moe_ep_rank == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_size": 2}, r"tp_size \(2\) x pp_size \(1\)"),
        ({"rank": 4}, "rank must be from 0 to 3"),
        ({"moe_ep_size": 3}, r"moe_ep_size \(3\) must equal"),
        ({"moe_tp_size": 0}, "moe_tp_size must be from 1"),
        ({"moe_cluster_size": 2}, "moe_cluster_size"),
        ({"dwdp_size": 2}, "DWDP"),
        ({"cp_size": 2}, "cp_size"),
    ],
)
def test_impossible_mappings(settings, message):
    with pytest.raises(ValueError, match=message):
        Mapping(**{"world_size": 4, "tp_size": 4} | settings)


@pytest.mark.parametrize(
    ("config", "formats"),
    [
        (QuantConfig("w4a16_nvfp4"), (Nvfp4Format(), None)),
        (QuantConfig("FP8_BLOCK_SCALES", group_size=128), (Fp8BlockFormat(), "fp8")),
        (QuantConfig("W8A16", activation_format="int8"), (Int8Format(), "int8")),
        (QuantConfig("W4A16_GPTQ", group_size=-1), (Int4Format(), None)),
        (
            QuantConfig("W4A8_AWQ", has_zero_point=True),
            (Int4Format(group_size=128, has_zero_point=True), "fp8"),
        ),
    ],
)
def test_algorithms_name_formats(config, formats):
    assert config.formats() == formats


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_algo": "Q4_K"}, "unknown quant_algo 'Q4_K'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
        ({"quant_algo": "FP8", "has_zero_point": True}, "has_zero_point"),
        ({"quant_algo": "W4A16", "group_size": 7}, "groups of 7"),
        ({"quant_algo": "FP8", "weight_format": Nvfp4Format()}, "not both"),
        ({"activation_format": "fp6"}, "activation_format"),
    ],
)
def test_no_quantization_option_is_ignored(settings, message):
    with pytest.raises(ValueError, match=message):
        QuantConfig(**settings)


def test_model_config_is_frozen_and_typed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ModelConfig().moe_backend = "CPU"
    with pytest.raises(TypeError, match="probe_backends"):
        ModelConfig(probe_backends="false")
    with pytest.raises(TypeError, match="enable_attention_dp"):
        Mapping(enable_attention_dp="false")
    with pytest.raises(ValueError, match="moe_max_num_tokens"):
        ModelConfig(moe_max_num_tokens=0)
