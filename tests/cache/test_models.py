"""Whole models under `expert_memory`, and their packed copies on disk."""

import errno
import json
import os
import shutil
from unittest import mock

import pytest
import torch

from moe_backends.cpu.packing import PanelQuantMethod
from moe_core import ModelConfig
from moe_core.bench.trace import LayerTrace, RoutingTrace
from moe_core.checkpoint import load_moe_block
from moe_core.eplb.layers import layers_of
from moe_core.hf import convert, load_model
from tests.bench.conftest import bench  # noqa: F401
from tests.checkpoint import tiny
from tests.gguf import writing
from tests.gguf.writing import assert_same_logits, logits
from tests.hf.test_generate import generate, saved  # noqa: F401
from tests.support.ranks import mapping

EXPERT = 3 * 32 * 32 * 4
HALF = 2 * 4 * EXPERT  # of two layers with eight experts


@pytest.fixture(scope="module")
def expected():
    return tiny.build("mixtral", intermediate_size=32)


@pytest.fixture
def folder(expected, tmp_path):
    expected.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def slots(model):
    return [moe.backend.setup.deployment.num_local_slots for moe in layers_of(model).values()]


def packings(load):
    with mock.patch.object(PanelQuantMethod, "pack", autospec=True) as pack:
        pack.side_effect = PACK
        return load(), pack.call_count


PACK = PanelQuantMethod.pack


def test_the_budget_is_for_the_whole_model(folder, expected, tmp_path):
    model = load_model(folder, expert_memory=7 * EXPERT + 1)
    assert slots(model) == [3, 4]
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(load_model(tmp_path / "saved"), expected)
    assert model.num_parameters() == expected.num_parameters()

    config = ModelConfig(expert_memory=HALF)
    converted = convert(convert(tiny.build("mixtral", intermediate_size=32), config), config)
    assert slots(converted) == slots(load_model(folder, model_config=config)) == [4, 4]
    assert_same_logits(converted, expected)
    with pytest.raises(ValueError, match=r"That takes 2\.00 times as much"):
        load_model(folder, expert_memory=2 * EXPERT)
    with pytest.raises(ValueError, match="expert_memory"):
        convert(tiny.build("mixtral"), config, pack=False)


def test_auto_takes_four_fifths_of_what_is_free(folder, monkeypatch):
    monkeypatch.setattr("moe_core.config.memory.free_memory", lambda device: 10 * EXPERT + 8)
    assert slots(load_model(folder, expert_memory="auto")) == [4, 4]


def test_each_step_of_decoding_has_the_resident_models_bits(folder):
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    models = [load_model(folder, quantize="int4", expert_memory=size) for size in (None, "12kB")]
    for moe in layers_of(models[0]).values():  # so that torch computes both models' routers
        moe.register_routing_hook(lambda *_: None)
    theirs, ours = (model.generate(torch.tensor([[5]]), **options).logits for model in models)
    assert torch.equal(torch.stack(ours), torch.stack(theirs))


def test_a_gguf_file_of_mixed_types(tmp_path, copies):
    tensors, expected = writing.qwen3()
    path = writing.write(tmp_path / "tiny.gguf", tensors)
    assert_same_logits(load_model(path, torch.float32, expert_memory="600KiB"), expected)
    assert len(copies()) == 2


def test_a_copy_is_packed_once_and_serves_any_budget(folder, expected, copies):
    load_model(folder, expert_memory=HALF)
    model, count = packings(lambda: load_model(folder, expert_memory=HALF // 2))
    assert count == len(copies()) == 2  # one expert of each layer, to compare
    assert packings(lambda: assert_same_logits(model, expected))[1] == 0
    load_model(folder, quantize="int8", expert_memory=HALF // 4)
    assert len(copies()) == 4


def test_a_copy_is_tied_to_its_source(folder, copies):
    load_model(folder, expert_memory=HALF)
    path, before = folder / "model.safetensors", (folder / "model.safetensors").stat()
    tiny.edit_tensors(folder, lambda t: [t[key].neg_() for key in t if ".experts.7.w2" in key])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_logits(load_model(folder, expert_memory=HALF), load_model(folder))
    assert len(copies()) == 2


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(100))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.unlink, "could not be read from .*experts: No such file"),
        (overwrite, "has changed"),
        (lambda path: os.truncate(path, 5000), "has changed"),
    ],
)
def test_a_copy_that_changes_or_vanishes(folder, expected, copies, spoil, message):
    model = load_model(folder, expert_memory=HALF)
    spoil(copies()[0])
    with pytest.raises(OSError, match=message):
        logits(model)
    assert_same_logits(load_model(folder, expert_memory=HALF), expected)
    assert_same_logits(model, expected)


def test_a_failed_read_leaves_the_model_usable(folder, expected):
    model = load_model(folder, expert_memory=HALF)

    def fail(descriptor, buffers, offset):
        buffers[0][:] = b"\x7f" * len(buffers[0])
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    for _ in range(2):
        with mock.patch("os.preadv", fail), pytest.raises(OSError, match="Input/output error"):
            logits(model)
        assert_same_logits(model, expected)


def test_a_disk_without_room_for_the_whole_model_is_refused_at_once(folder, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=15 * EXPERT)
    config = ModelConfig(expert_memory=HALF, expert_cache_dir=tmp_path / "chosen")
    message = r"needs 192.0 KiB on disk .*chosen/experts-v1 has 180.0 KiB free"
    with mock.patch("shutil.disk_usage", return_value=usage), pytest.raises(OSError, match=message):
        load_model(folder, model_config=config)
    assert {path.suffix for path in (tmp_path / "chosen").glob("*/*")} <= {".lock"}


def test_an_interrupted_packing_leaves_no_copy(folder, expected, copies):
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load_model(folder, expert_memory=HALF)
    assert not copies()
    assert_same_logits(load_model(folder, expert_memory=HALF), expected)


def load_on_a_rank(folder, cache, is_shared):
    layout = {"mapping": mapping(2, dp=False)} if is_shared else {}
    config = ModelConfig(expert_memory=HALF // 2, expert_cache_dir=cache, **layout)
    torch.distributed.barrier()
    model, count = packings(lambda: load_model(folder, model_config=config))
    return logits(model), count


@pytest.mark.parametrize("is_shared", [False, True], ids=["two programs", "two ranks"])
def test_two_processes_pack_each_expert_once(ranks, folder, expected, tmp_path, is_shared):
    results = ranks(2).run(load_on_a_rank, folder, tmp_path / "cache", is_shared)
    assert sum(count for _, count in results) == 16 + 4
    for found, _ in results:
        torch.testing.assert_close(found, logits(expected), rtol=1e-4, atol=1e-4)


def test_a_block(folder, expected):
    block = load_moe_block(folder, 1, model_config=ModelConfig(expert_memory=2 * EXPERT))
    x = tiny.tokens(1, 9, 32)
    torch.testing.assert_close(block(x), tiny.block_output(expected, 1, x))
    assert block.experts.cache_stats.misses > 2


def test_generate_reports_hits_and_bytes(saved):  # noqa: F811
    folder, expected = saved
    report = json.loads(generate(folder, "--raw", "--json", "--expert-memory", "96KiB").stdout)
    assert (report["token_ids"], report["expert_bytes"]) == (expected([5, 9, 30]), [HALF])
    assert 0 < report["hit_rate"] < 1 and report["bytes_read"] % EXPERT == 0
    assert "% hits, " in generate(folder, "--expert-memory", HALF).stdout


def test_bench_replays_a_trace_against_a_budget(bench, folder, tmp_path):  # noqa: F811
    ids = torch.tensor([[0, 1], [0, 2], [0, 1], [2, 0]], dtype=torch.int32)
    layer = LayerTrace(num_experts=8, ids=ids, weights=torch.ones(4, 2), call_sizes=(4,))
    RoutingTrace({0: layer, 1: layer}).save(path := tmp_path / "trace")
    settings = {"replay_file": path, "tokens": [1], "dtype": "float32", "layer_indices": [1]}
    (row,) = bench(model=str(folder), expert_memory=HALF, **settings).cache_rows
    assert (row.slots, row.hit_rate, row.bytes_read) == (4, 5 / 8, 3 * EXPERT)
