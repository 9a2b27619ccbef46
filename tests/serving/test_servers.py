"""Granite behind vLLM and behind transformers serve. scripts/get_vllm.sh sets vLLM up."""

import subprocess
import sys

import pytest

from moe_core.hf import load_model
from tests.serving.servers import COUNTRIES, GRANITE, VLLM, transformers_serve, vllm
from tests.training.test_peft import adapted, lora

pytestmark = pytest.mark.serving


def assert_knows_capitals(answers):
    assert [
        city for city, text in zip(COUNTRIES.values(), answers, strict=True) if city not in text
    ] == []


@pytest.fixture(scope="module")
def stock_text():
    with vllm("--dtype", "float32") as server:
        assert "runs the" not in server.log
        assert_knows_capitals(answers := server.capitals())
        return answers


def test_in_fp32_vllm_gives_its_stock_text(stock_text):
    with vllm("--dtype", "float32", settings={}) as server:
        assert "CpuFusedMoE runs the unquantized experts" in server.log
        assert server.capitals() == stock_text


def test_so_does_transformers_serve(stock_text):
    with transformers_serve("--dtype", "float32") as server:
        assert server.capitals() == stock_text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "StackedMoE"}, "StackedMoE runs the unquantized"),
        ({"quantize": "int4", "expert_memory": "400MiB"}, "CpuFusedMoE runs the int4"),
    ],
    ids=["an outside unit", "int4 in a cache"],
)
def test_vllm_follows_our_settings(settings, message):
    with vllm(settings=settings) as server:
        assert message in server.log
        assert_knows_capitals(server.capitals())


def test_a_quantized_checkpoint_stays_packed_in_vllm(tmp_path):
    command = [sys.executable, "-m", "moe_core", "quantize", GRANITE, "--format", "int4"]
    subprocess.run([*command, "-o", tmp_path / "int4"], check=True)
    strict = "--model-loader-extra-config", '{"enable_weights_track": true}'
    with vllm(*strict, model=tmp_path / "int4", settings={}) as server:
        assert "CpuFusedMoE runs the int4" in server.log
        assert_knows_capitals(server.capitals())


def test_transformers_serve_with_int4():
    with transformers_serve("--quantize", "int4") as server:
        assert_knows_capitals(server.capitals())


def test_transformers_serve_takes_an_adapter(tmp_path):
    """This one was never trained, and is so large that the model forgets what it knew."""
    model = adapted(load_model(GRANITE), lora(target_modules=[]))
    model.save_pretrained(tmp_path)
    with transformers_serve(model=tmp_path) as server:
        assert (text := server.answer("What is the capital of France?")) and "Paris" not in text


def test_vllm_refuses_tensor_parallelism():
    with pytest.raises(RuntimeError, match="does not go with tensor, expert and data parallelism"):
        vllm("--tensor-parallel-size", "2", settings={}).__enter__()


def test_unasked_the_plug_in_does_not_import_moe_core(tmp_path):
    code = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); "
        "print('moe_core_vllm' in sys.modules, 'moe_core' in sys.modules)"
    )
    output = subprocess.check_output([VLLM / "python", "-c", code], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "True False"
