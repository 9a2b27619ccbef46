"""Tiny models of other families in vLLM's engine, with its experts and with ours."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.checkpoint import tiny
from tests.checkpoint.writers import (
    DIALECTS,
    GPT_OSS_MXFP4,
    is_routed,
    quantize_folder,
    write_gpt_oss_blocks,
)
from tests.serving.servers import VLLM, VLLM_ENVIRONMENT

pytestmark = pytest.mark.serving

IDS = tiny.token_ids()[0].tolist()
# Sizes and constants that vLLM's CPU attention and its models are fixed to.
HEADS = {"hidden_size": 64, "head_dim": 32}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MODELS = {
    "qwen3_moe": HEADS,
    "gpt_oss": HEADS | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "deepseek_v3": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "llama4_text": HEADS | {"num_experts_per_tok": 1},
    "mixtral": HEADS | {"hidden_size": 128, "intermediate_size": 128},
}
PACKED = {"int4": "mixtral", "mxfp4": "gpt_oss"}
REFUSALS = {
    "does not go with --enable-lora": {"enable_lora": True},
    "does not go with --load-format dummy": {"load_format": "dummy"},
    "does not go with --moe-backend": {"moe_backend": "triton"},
    "in its expert width: vLLM has 64": {"hf_overrides": {"intermediate_size": 64}},
    "in its activation: vLLM has silu": {"model": "granitemoeshared"},
    "quantize must be one of int8": {"additional_config": {"moe_core": {"quantize": "int3"}}},
}


def pack_int4(folder):
    dialect, dense = DIALECTS["ct int4"], ["lm_head", "re:.*self_attn.*", "re:.*gate$"]
    config = dialect.config | {"ignore": dense}
    return quantize_folder(folder, config, lambda module: is_routed(module) and dialect.write)


def pack_mxfp4(folder):
    tiny.edit_config(folder, quantization_config=GPT_OSS_MXFP4)
    return write_gpt_oss_blocks(folder, seed=0)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name, changes in (MODELS | {"granitemoeshared": {"hidden_size": 64}}).items():
        tiny.build(name, **changes).save_pretrained(folder / name)
    # A packed checkpoint's base gets the values that its codes stand for.
    for (name, base), pack in zip(PACKED.items(), (pack_int4, pack_mxfp4), strict=True):
        decoded = pack(shutil.copytree(folder / base, folder / name))
        tiny.edit_tensors(folder / base, lambda tensors, new=decoded: tensors.update(new))

    jobs = {f"stock {name}": {"model": name, "quantization": None} for name in MODELS}
    jobs |= {name: {"model": name} for name in [*MODELS, *PACKED]} | REFUSALS
    # vLLM's method for gpt-oss's dense layers takes only bf16.
    jobs["mxfp4"]["dtype"] = "bfloat16"
    jobs["decoded mxfp4"] = {"model": "gpt_oss", "dtype": "bfloat16"}
    ours = {"model": "mixtral", "dtype": "float32", "quantization": "moe_core"}
    jobs = {name: (IDS, ours | options) for name, options in jobs.items()}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run(
        [VLLM / "python", Path(__file__).with_name("score_in_vllm.py"), "jobs.json"],
        cwd=folder,
        env=os.environ | VLLM_ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        check=True,
    )
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", [*MODELS, "int4"])
def test_log_probabilities_equal_stock_vllms(results, name):
    assert isinstance(results[name], list), results[name]
    assert results[name] == pytest.approx(results[f"stock {PACKED.get(name, name)}"], abs=1e-4)


def test_gpt_oss_as_published_equals_its_decoded_weights(results):
    assert isinstance(results["mxfp4"], list), results["mxfp4"]
    assert results["mxfp4"] == pytest.approx(results["decoded mxfp4"], rel=2**-7)


def test_a_routers_bias_that_lies_among_the_experts_still_reaches_vllm(tmp_path):
    """Laguna's does. vLLM cannot route that model on a CPU, so only the keys are tried."""
    keys = ["mlp.experts.0.up_proj.weight", "mlp.experts.e_score_correction_bias"]
    code = (
        "from moe_core_vllm.config import MoeCoreConfig as Config; "
        f"print(Config().get_checkpoint_weight_mapper().apply_list({keys}))"
    )
    output = subprocess.check_output([VLLM / "python", "-c", code], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == str(keys[1:])


@pytest.mark.parametrize("message", REFUSALS)
def test_what_we_would_not_honour_is_refused(results, message):
    assert message in results[message]
