import subprocess
import sys

import pytest

from moe_core import ModelConfig, QuantConfig
from moe_core.config import MoeLoadBalancerConfig
from moe_core.config.limits import MAX_YAML_BYTES

OURS = "moe_backend: cpu  # ünï\nmoe_max_num_tokens: 64\nmoe_load_balancer: {num_slots: 8}\n"
THEIRS = "moe_config:\n  backend: cpu\n  max_num_tokens: 64\n  load_balancer: placement.yaml\n"
EXPECTED = ModelConfig(
    moe_backend="cpu", moe_max_num_tokens=64, moe_load_balancer=MoeLoadBalancerConfig(8)
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "placement.yaml").write_text("num_slots: 8")
        (tmp_path / "my config.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return ModelConfig.from_yaml(tmp_path / "my config.yaml")

    return read


@pytest.mark.parametrize("text", [OURS, THEIRS])
@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda t: t.replace("\n", "\r\n"),
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
        lambda t: t.replace("64", '"64"'),
        lambda t: t.replace("64", "064"),  # not octal
        lambda t: t.replace(": ", ":\t").replace("\n", "\t# note\n"),
    ],
)
def test_files_as_people_save_them(read, text, save):
    assert read(save(text)) == EXPECTED


def test_other_shapes_of_file(read, caplog):
    assert read("# nothing yet\n") == ModelConfig()
    assert read("num_slots: 8").moe_load_balancer == EXPECTED.moe_load_balancer
    assert read("quant_config: {quant_algo: fp8}").quant_config == QuantConfig("FP8")
    assert read(THEIRS + "kv_cache_config: {dtype: fp8}") == EXPECTED
    assert "kv_cache_config" in caplog.text


def test_other_ways_to_write_a_value(read):
    assert read("moe_backend:\nmapping:\nmoe_config: {backend: ~}") == ModelConfig()
    for text in ("64.0", "+64", "6_4", "' 64 '"):
        assert read(f"moe_max_num_tokens: {text}").moe_max_num_tokens == 64
    for text in ("False", "no", "OFF", "f", "n", "0"):
        assert read(f"probe_backends: {text}").probe_backends is False


def test_a_balancers_dict_is_converted_as_its_file_is():
    given = {"num_slots": 2.0, "initial_global_assignments": {"3": ("1", 0)}, "split_tokens": 1}
    expected = MoeLoadBalancerConfig(2, {3: [1, 0]}, split_tokens=True)
    assert ModelConfig(moe_load_balancer=given).moe_load_balancer == expected


def test_padded_numbers_in_a_placement_are_decimal(read):
    ids = ", ".join(f"{expert:03}" for expert in range(12))
    config = read(f"num_slots: 12\ninitial_global_assignments:\n  010: [{ids}]")
    assert config.moe_load_balancer.initial_global_assignments == {10: list(range(12))}


@pytest.mark.parametrize("style", ["block", "flow"])
def test_a_large_placement_opens(read, style):
    ids = list(range(1024))
    slots = f" {ids}" if style == "flow" else "".join(f"\r\n    - {i}" for i in ids)
    layers = "".join(f"  {layer}:{slots}\r\n" for layer in range(100))
    config = read(f"num_slots: 1024\r\ninitial_global_assignments:\r\n{layers}")
    assert config.moe_load_balancer.initial_global_assignments == dict.fromkeys(range(100), ids)


def test_reading_stops_at_the_limit_of_values(read, monkeypatch):
    monkeypatch.setattr("moe_core.config.yaml_text.MAX_YAML_VALUES", 100)
    with pytest.raises(ValueError, match="more than the limit of 100 values"):
        read("- 0\n" * 200 + "} never reached")


def test_files_open_without_libyaml_or_pydantic(tmp_path):
    (path := tmp_path / "config.yaml").write_text(OURS)
    code = (
        "import sys; sys.modules['yaml._yaml'] = sys.modules['pydantic'] = None\n"
        "import moe_core, yaml; assert not yaml.__with_libyaml__\n"
        "assert moe_core.ModelConfig.from_yaml(sys.argv[1]).moe_max_num_tokens == 64"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("moe_bakend: cpu", r"unknown key moe_bakend \(did you mean moe_backend"),
        (THEIRS + "moe_bakend: cpu", "unknown key moe_bakend"),
        ("moe_config: {bakend: cpu}", r"moe_config.bakend \(did you mean backend"),
        ("num_slot: 8\nlayer_updates_per_iter: 1", "num_slots is missing; unknown key num_slot "),
        ("moe_load_balancer:\nnum_slots: 8", "num_slots belongs under"),
        ("num_slots: 2\ninitial_global_assignments: {1: [0, 1], 01: [1, 0]}", "layer 1 twice"),
        ("num_slots: 2\ninitial_global_assignments: {1: [0]}", "yaml: layer 1 lists 1 slots"),
        (
            "num_slots: 8\nlayer_updates_per_iter: on",
            "layer_updates_per_iter must be an integer, got 'on'",
        ),
        ("moe_max_num_tokens: 4:16", "integer, got '4:16'"),
        ("moe_backend:cpu\nprobe_backends: no", r"1 \| moe_backend:cpu"),
        ("moe_backend:\xa0cpu\nprobe_backends: no", "line 1 has the character NO-BREAK SPACE"),
        ("\n", "it is empty"),
        ("moe_max_num_tokens: many", "moe_max_num_tokens must be an integer, got 'many'"),
        ("moe_max_num_tokens: yes", "moe_max_num_tokens must be an integer"),
        (THEIRS + "moe_backend: vanilla", "disagree"),
        (THEIRS + "dwdp_config: {dwdp_size: 2}", "DWDP"),
        ("moe_backend: a\nmoe_backend: b", "line 2 repeats"),
        ("mapping: {tp_size: }", "mapping.tp_size must be an integer, got nothing"),
        ("mapping: {rank: 0}", "unknown key mapping.rank"),
        ("moe_config: {max_num_tokens: 0}", "moe_config.max_num_tokens must be from 1"),
        ("quant_config: {activation_format: fp6}", "activation_format 'fp6' is not supported"),
        ("mapping: {tp_size: 2}", "torchrun"),
        ("a:\n\tb: 1", "line 2 is indented with a tab"),
        ("- 1", "must hold `key: value` lines"),
        ("a: !!python/object/apply:os.getpid []", "constructor"),
        (b"a: \xe9t\xe9", "UTF-8"),
        pytest.param("- " * 100_000, "nests deeper", id="deep"),
        pytest.param(BOMB, "more than the limit", id="aliases"),
        pytest.param(b"#" * (MAX_YAML_BYTES + 1), "over the limit", id="long"),
        pytest.param("- 0\n" * 1_000_000, "over the limit of 2 MiB", id="many"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=f"(?s)my config.*{message}"):
        read(content)
