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
    assert "weight-only" in out and "communication: ALLTOALL" in out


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
