"""Whole models under `expert_memory`, and their packed copies on disk."""

import errno
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_backends.cpu.packing import PanelQuantMethod
from moe_core import ModelConfig
from moe_core.bench.trace import LayerTrace, RoutingTrace
from moe_core.checkpoint import load_moe_block
from moe_core.checkpoint.files import ModelFiles
from moe_core.dialects.stored import files_of, in_memory
from moe_core.eplb.layers import layers_of
from moe_core.hf import convert, load_model
from moe_core.hf.packed import PackedExperts
from tests.bench.conftest import bench  # noqa: F401
from tests.checkpoint import tiny
from tests.gguf import writing
from tests.gguf.writing import assert_same_logits, logits
from tests.hf import architectures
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
CHECK_ROOM = "moe_core.store.cache.packed_copy._check_room"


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
    with pytest.raises(ValueError, match=r'every layer. The least that works is "48.0KiB"'):
        load_model(folder, expert_memory=2 * EXPERT)
    with pytest.raises(ValueError, match="expert_memory"):
        convert(tiny.build("mixtral"), config, pack=False)


def test_each_layer_gets_its_least_first(tmp_path):
    tiny.build("hunyuan_v1_moe", moe_topk=[3, 2], intermediate_size=32).save_pretrained(tmp_path)
    assert slots(load_model(tmp_path, expert_memory=5 * EXPERT)) == [3, 2]


def test_the_least_budget_that_is_named_works(folder):
    with pytest.raises(ValueError, match="too small at 1 bytes") as refusal:
        load_model(folder, quantize="int4", expert_memory=1)
    least = str(refusal.value).split('"')[1]
    assert slots(load_model(folder, quantize="int4", expert_memory=least)) == [2, 2]


def test_converting_again_keeps_to_the_models_budget(expected):
    model, config = tiny.build("mixtral", intermediate_size=32), ModelConfig(expert_memory=HALF)
    with pytest.raises(ValueError, match="too small"):
        convert(model, ModelConfig(expert_memory=3 * EXPERT))
    full = mock.patch(CHECK_ROOM, side_effect=[None, OSError("full")])
    with full, pytest.raises(OSError, match="full"):
        convert(model, config)
    assert slots(convert(model, ModelConfig(expert_memory="96KiB"))) == [4, 4]
    assert_same_logits(model, expected)
    for other in (None, HALF // 2, "auto"):
        with pytest.raises(ValueError, match="under another model_config"):
            convert(model, ModelConfig(expert_memory=other))


def test_saving_does_not_gather_all_experts(folder, expected, tmp_path):
    model = load_model(folder, expert_memory=HALF)
    with mock.patch.object(PackedExperts, "state_dict", side_effect=AssertionError):
        model.save_pretrained(tmp_path / "saved")
    assert_same_logits(type(expected).from_pretrained(tmp_path / "saved"), expected)


def test_a_cast_that_leaves_too_few_slots(folder):
    model = load_model(folder, torch.bfloat16, expert_memory=3 * EXPERT)
    with pytest.raises(ValueError, match=r"2 experts of layer 0 in torch\.float32"):
        model.float()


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


def test_a_copy_is_tied_to_every_shard_of_rearranged_experts(tmp_path, copies):
    architectures.build("inkling").save_pretrained(tmp_path, max_shard_size="8KB")
    layers = [m.layer for m in load_model(tmp_path).modules() if isinstance(m, PackedExperts)]
    budget = sum(t.nbytes for moe in layers for t in moe.backend.weights.values()) * 3 // 4
    load_model(tmp_path, expert_memory=budget)
    assert len(copies()) == len(layers)
    for key, stored in ModelFiles(tmp_path).tensors().items():
        if ".experts.w13" in key:  # not the first expert, which every load compares
            tensors = {name: tensor.clone() for name, tensor in load_file(stored.path).items()}
            tensors[key][1:].neg_()
            save_file(tensors, stored.path, {"format": "pt"})
    cached, whole = (load_model(tmp_path, expert_memory=size) for size in (budget, None))
    assert not torch.equal(*(layer_state(m)["1.w1.weight"] for m in (whole, layers[0])))
    torch.testing.assert_close(cached.state_dict(), whole.state_dict(), rtol=0, atol=0)


def layer_state(model):
    return next(m for m in model.modules() if hasattr(m, "cache_stats")).state_dict()


def test_layers_that_come_from_the_same_tensors_have_a_copy_each(tmp_path, copies):
    tiny.build("ernie4_5_vl_moe", moe_intermediate_size=[16, 16]).save_pretrained(tmp_path)
    whole = load_model(tmp_path)
    layers = [m.layer for m in whole.modules() if isinstance(m, PackedExperts)]
    budget = sum(t.nbytes for moe in layers for t in moe.backend.weights.values()) * 3 // 4
    cached = load_model(tmp_path, expert_memory=budget)
    assert len(copies()) == len(layers)
    torch.testing.assert_close(cached.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_what_is_partly_in_memory_has_no_files(folder):
    stored = [*ModelFiles(folder).tensors().values()]
    assert files_of(stored) == (folder / "model.safetensors",)
    assert files_of([*stored, in_memory("", torch.ones(1))]) == ()


def test_a_running_model_outlives_its_copy(folder, expected, copies):
    model, first = load_model(folder, expert_memory=HALF), copies()
    (folder / "model.safetensors").chmod(0o600)
    load_model(folder, expert_memory=HALF)
    assert not {*first} & {*copies()}
    assert [path.stat().st_mode & 0o777 for path in copies()] == [0o600] * 2
    assert_same_logits(model, expected)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(100))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (overwrite, "has changed"),
        (lambda path: os.truncate(path, 5000), "has changed"),
    ],
)
def test_a_copy_that_is_written_into(folder, expected, copies, spoil, message):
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


def test_the_disk_needs_room_only_for_what_will_be_written(folder, copies, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=8 * EXPERT)
    with mock.patch("shutil.disk_usage", return_value=usage):
        assert slots(load_model(folder, expert_memory=15 * EXPERT)) == [7, 8]
    [first] = copies()
    load_model(folder, expert_memory=HALF)
    first.unlink()
    with mock.patch("shutil.disk_usage", return_value=usage):
        load_model(folder, expert_memory=HALF)
    assert first.exists()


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
