"""`moe-core eplb`."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file
from typer.testing import CliRunner

from moe_core.cli.eplb import app
from moe_core.eplb.loads_file import read_loads

# Layers 1 and 3, with two batches each.
STORED = Path(__file__).parents[1] / "stored/loads_v1.safetensors"
COUNTS = [[[50, 5, 5, 0], [5, 5, 5, 5]], [[40, 5, 5, 10], [15, 15, 5, 5]]]


def eplb(*arguments):
    result = CliRunner().invoke(app, ["eplb", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def placement(tmp_path):
    eplb("plan", STORED, "--ranks", 2, "--num-slots", 6, "-o", tmp_path / "placement.yaml")
    return tmp_path / "placement.yaml"


@pytest.fixture
def statistics(tmp_path):
    """COUNTS as TensorRT-LLM records them on two ranks."""
    (folder := tmp_path / "expert_statistic").mkdir()
    (folder / "meta_info.json").write_text('{"num_experts": 4, "num_experts_per_token": 2}')
    counts = torch.tensor(COUNTS)
    for rank, share in enumerate((counts // 3, counts - counts // 3)):
        keys = [(f"{99 + i}_{1 + 2 * n}", share[i, n].clone()) for i in (0, 1) for n in (0, 1)]
        save_file(dict(keys), folder / f"rank{rank}.safetensors")
    return folder


def test_the_stored_file_and_tensorrt_llms_statistics_are_read(statistics):
    for loads in map(read_loads, (STORED, statistics)):
        assert (loads.layer_indices, loads.counts.tolist()) == ([1, 3], COUNTS)


def test_a_plan_has_only_tensorrt_llms_keys(placement):
    data = yaml.safe_load(placement.read_text())
    assignments = data.pop("initial_global_assignments")
    assert data == {"num_slots": 6, "layer_updates_per_iter": 0}
    assert list(assignments) == [1, 3]
    assert assignments[1][:3].count(0) == assignments[1][3:].count(0) == 1


def test_planning_again_for_the_same_loads_moves_nothing(placement):
    before = placement.read_text()
    facts = eplb("plan", STORED, "--ranks", 2, "--current", placement, "-o", placement, "--json")
    assert json.loads(facts) == {"num_slots": 6, "before": 1, "after": 1, "moved": 0}
    assert placement.read_text() == before


def test_planning_again_keeps_the_files_settings_and_other_layers(placement):
    text = placement.read_text().replace("per_iter: 0", "per_iter: 2\nsplit_tokens: true")
    placement.write_text(text + "  9: [3, 2, 1, 0, 1, 2]\n")
    before = yaml.safe_load(placement.read_text())
    eplb("plan", STORED, "--ranks", 2, "--current", placement, "-o", placement)
    assert yaml.safe_load(placement.read_text()) == before


def test_the_report_gives_balance_before_and_after(tmp_path):
    text = "num_slots: 6\ninitial_global_assignments: {1: [0,1,2, 0,1,3], 3: [0,1,2, 3,0,1]}"
    (path := tmp_path / "placement.yaml").write_text(text)
    first, second = json.loads(eplb("report", STORED, path, "--ranks", 2, "--json"))["layers"]
    assert (first["rank_loads_before"], first["rank_loads_after"]) == ([100, 20], [60, 60])
    assert (first["before"], first["after"], second["before"]) == (0.6, 1, 0.75)
    assert first["batch_before"] == pytest.approx((30 / 55 + 30 / 45) / 2)
    assert (first["batch_after"], first["batch_split"]) == (pytest.approx(30 / 32.5), 1)

    printed = eplb("report", STORED, path, "--ranks", 2, "--plot", tmp_path / "loads.SVG")
    assert ["mean", "0.675", "1.000"] in [line.split()[:3] for line in printed.splitlines()]
    assert "Before: balance 0.675" in (tmp_path / "loads.SVG").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan {loads} --ranks 4 --num-slots 6 -o {out}", "6 slots do not divide among 4 ranks"),
        ("plan {loads} --ranks 2 --num-slots 8 --current {yaml} -o {out}", "--num-slots is 8, but"),
        ("plan {yaml} --ranks 2 -o {out}", "placement.yaml is not from `moe-core eplb record`"),
        ("plan {loads} --ranks 2 --nodes 2 -o {out}", "needs --groups"),
        ("plan {folder} --ranks 2 -o {out}", r"no rank\*.safetensors"),
        ("plan {loads} --ranks 2 -o {folder}/absent/p.yaml", "cannot write"),
        ("plan {yaml} --ranks 2 -o {yaml}", "would be overwritten"),
        ("report {loads} {yaml} --ranks 4", "6 slots do not divide among 4 ranks"),
        ("report {loads} {yaml} --ranks 2 --plot {out}", "--plot takes a file ending in .png"),
    ],
)
def test_bad_arguments_get_a_message_and_write_nothing(placement, tmp_path, arguments, message):
    paths = {"loads": STORED, "yaml": placement, "folder": tmp_path, "out": tmp_path / "out"}
    before = placement.read_text()
    with pytest.raises(ValueError, match=message):
        eplb(*(word.format(**paths) for word in arguments.split()))
    assert list(tmp_path.iterdir()) == [placement] and placement.read_text() == before


@pytest.mark.parametrize(
    ("tensors", "version", "message"),
    [
        ({"0": [[1]]}, "2", "has version 2"),
        ({"weight": [[1]]}, "1", "a tensor named 'weight'"),
        ({"0": [[-1]]}, "1", "not a 2-D tensor of token counts"),
        ({"0": [[0, 0]]}, "1", "records no tokens"),
        ({"0": [[1, 2]], "1": [[1]]}, "1", r"but layer 1 has \[1, 1\]"),
    ],
)
def test_a_bad_loads_file_is_refused(tmp_path, tensors, version, message):
    metadata = {"format": "moe-core loads", "version": version}
    save_file({k: torch.tensor(v) for k, v in tensors.items()}, tmp_path / "loads", metadata)
    with pytest.raises(ValueError, match=message):
        read_loads(tmp_path / "loads")


@pytest.mark.parametrize("name", ["rank0.safetensors", "meta_info.json"])
def test_no_file_of_the_statistics_is_overwritten(statistics, placement, name):
    with pytest.raises(ValueError, match="would be overwritten"):
        eplb("plan", statistics, "--ranks", 2, "-o", statistics / name)
    (link := statistics.parent / "loads.png").symlink_to(statistics / name)
    with pytest.raises(ValueError, match="would be overwritten"):
        eplb("report", statistics, placement, "--ranks", 2, "--plot", link)
    for _ in range(2):
        eplb("plan", statistics, "--ranks", 2, "-o", statistics / "placement.yaml")


def test_a_placement_too_large_to_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_core.cli.eplb.MAX_YAML_VALUES", 20)
    with pytest.raises(ValueError, match="limit of 20 values"):
        eplb("plan", STORED, "--ranks", 2, "--num-slots", 8, "-o", tmp_path / "placement.yaml")
    assert not list(tmp_path.iterdir())


def test_statistics_counted_by_slot_are_refused(statistics):
    save_file({"99_1": torch.ones(6, dtype=torch.int64)}, statistics / "rank0.safetensors")
    with pytest.raises(ValueError, match="6 counts for 4 experts"):
        read_loads(statistics)


def test_record_counts_what_transformers_routers_choose(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests.checkpoint import tiny

    model = tiny.build("mixtral")
    model.save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(tiny.VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    ids = tiny.token_ids(20)[0]
    text, output = tmp_path / "text.txt", tmp_path / "loads"
    text.write_bytes(("\ufeff" + "\r\n".join(map(str, ids.tolist()))).encode())

    options = ["-o", output, "--device", "cpu", "--batch-tokens", 8]
    assert json.loads(eplb("record", tmp_path, text, *options, "--json"))["tokens"] == 20
    for counts, batch in zip(read_loads(output).counts, ids.split(8), strict=True):
        all_logits = model(batch[None], output_router_logits=True).router_logits
        for layer, logits in zip(counts, all_logits, strict=True):
            chosen = logits.topk(model.config.num_experts_per_tok).indices
            assert layer.tolist() == chosen.flatten().bincount(minlength=len(layer)).tolist()

    for name in ("config.json", "model.safetensors", "tokenizer.json", "text.txt"):
        with pytest.raises(ValueError, match="would be overwritten"):
            eplb("record", tmp_path, text, "-o", tmp_path / name)
    for content, message in ((b" \n", "has no text"), ("text".encode("utf-16"), "not UTF-8")):
        text.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            eplb("record", tmp_path, text, *options)
