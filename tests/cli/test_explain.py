import json
import sys

import pytest

from moe_core.cli import main

SHAPE = ["E=8,K=2,H=256,I=128"]


@pytest.fixture
def explain(monkeypatch, capsys):
    def explain(*arguments):
        monkeypatch.setattr(sys, "argv", ["moe-core", "explain", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return explain


@pytest.mark.parametrize("sm", [80, 90, 100, 120])
def test_it_answers_for_a_gpu_that_is_not_there(explain, sm):
    code, out = explain(*SHAPE, "--sm", sm, "--json")
    report = json.loads(out)
    assert (code, report["winner"], report["deployment"]["env"]["sm"]) == (0, "TritonFusedMoE", sm)
    assert {r["name"]: r["reason"] for r in report["rejected"]}[
        "CpuFusedMoE"
    ] == "device_unsupported"


def test_a_model_and_a_layout(explain, tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "mixtral", "num_hidden_layers": 1, **sizes})
    )
    code, out = explain(
        tmp_path,
        "--device",
        "cpu",
        "--format",
        "nvfp4",
        "--moe-ep-size",
        2,
        "--enable-attention-dp",
    )
    assert code == 0
    assert out.startswith("CpuFusedMoE (auto; requested AUTO) for E=4 K=2 H=64 I=32 bfloat16 nvfp4")
    assert "weight-only" in out and "communication: SHARED_MEMORY" in out


def test_a_named_shape_with_another_activation_and_biases(explain):
    _, out = explain("mixtral-8x7b", "--activation", "relu2", "--bias", "--sm", 90, "--json")
    problem = json.loads(out)["problem"]
    assert "float16" in explain(*SHAPE, "--dtype", "FP16")[1].split()
    assert (problem["intermediate_size"], problem["bias"]) == (14336, True)
    assert "relu2" in problem["activation"]


def test_a_refused_backend_exits_with_its_reason(explain):
    code, out = explain(*SHAPE, "--backend", "CuteDslB12xFusedMoE", "--sm", 90, "--format", "NVFP4")
    assert code == 1 and "sm_unsupported" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["E=8,K=2"], "no sizes such as"),
        (["E=8,K=9,H=8,I=8"], "K must be from 1 to 8"),
        ([*SHAPE, "--activation", "tanh"], "one of Geglu"),
        ([*SHAPE, "--dtype", "int8"], "not int8"),
        ([*SHAPE, "--device", "cuda:99"], "torch finds"),
        ([*SHAPE, "--device", "gpu"], "--device takes"),
        ([*SHAPE, "--backend", "nope"], "unknown moe_backend"),
    ],
)
def test_bad_input_gets_one_message(explain, arguments, message):
    assert message in explain(*arguments)[0]


def write_config(folder, model_type, **settings):
    settings |= {"hidden_size": 4096, "num_experts_per_tok": 2, "num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    return folder


def test_memory_counts_every_layer_on_the_fullest_rank(explain, tmp_path):
    write_config(tmp_path, "mixtral", intermediate_size=65536, num_local_experts=65)
    layout = ["--moe-ep-size", 2, "--moe-tp-size", 2, "--sm", 80]
    memory = json.loads(explain(tmp_path, *layout, "--json")[1])["memory"]
    assert memory["expert_bytes_per_rank"] == 3 * 33 * 3 * 4096 * 32768 * 2
    assert memory["device_bytes"] == 80 * 2**30
    assert "74.2 GiB on each rank" in (out := explain(tmp_path, *layout)[1])
    assert "exceeds" not in out
    assert "exceeds the 80.0 GiB of the largest sm_80 GPU" in explain(tmp_path, "--sm", 80)[1]
    assert "exceeds" not in explain(tmp_path, "--sm", 80, "--format", "mxfp4")[1]
    huge = "E=65536,K=2,H=65536,I=65536"
    assert "of this device" in explain(huge, "--device", "cpu")[1]


def test_it_says_when_the_unit_has_not_run_on_that_architecture(explain):
    assert "has no record of a run on sm_86" in explain(*SHAPE, "--sm", 86)[1]
    assert json.loads(explain(*SHAPE, "--device", "cpu", "--json")[1])["has_run"] is True
    assert "no record" not in explain(*SHAPE, "--device", "cpu")[1]


def test_an_architecture_without_a_family_is_described_by_transformers(explain, tmp_path):
    periods = {"expert_layer_period": 2, "expert_layer_offset": 0}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_config(
        tmp_path, "jamba", intermediate_size=512, num_experts=6, quantization_config=fp8, **periods
    )
    report = json.loads(explain(tmp_path, "--sm", 90, "--json")[1])
    sizes = [
        report["problem"][k] for k in ("num_experts", "top_k", "hidden_size", "intermediate_size")
    ]
    assert (sizes, report["memory"]["layers"]) == ([6, 2, 4096, 512], 2)
    assert "Fp8Block" in str(report["problem"]["weight_format"])
    write_config(tmp_path, "novel_moe", num_experts=6)
    assert "'novel_moe' is no known MoE family" in explain(tmp_path)[0]
    write_config(tmp_path, "jetmoe")
    assert "does not use transformers' experts interface" in explain(tmp_path)[0]
