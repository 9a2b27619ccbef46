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


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("moe_bakend: cpu", "moe_bakend: Extra inputs"),
        (THEIRS + "moe_bakend: cpu", "moe_bakend: Extra inputs"),
        ("moe_config: {bakend: cpu}", "moe_config.bakend"),
        ("moe_max_num_tokens: many", "moe_max_num_tokens: .*integer"),
        ("moe_max_num_tokens: yes", "moe_max_num_tokens: .*integer"),
        (THEIRS + "moe_backend: vanilla", "disagree"),
        (THEIRS + "dwdp_config: {dwdp_size: 2}", "DWDP"),
        ("moe_backend: a\nmoe_backend: b", "line 2 repeats"),
        ("mapping: {tp_size: 2}", "torchrun"),
        ("a:\n\tb: 1", "line 2"),
        ("- 1", "top level"),
        ("a: !!python/object/apply:os.getpid []", "constructor"),
        (b"a: \xe9t\xe9", "UTF-8"),
        pytest.param("- " * 100_000, "nests deeper", id="deep"),
        pytest.param(BOMB, "more than the limit", id="aliases"),
        pytest.param(b"#" * (MAX_YAML_BYTES + 1), "over the limit", id="long"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=f"(?s)my config.yaml.*{message}"):
        read(content)
