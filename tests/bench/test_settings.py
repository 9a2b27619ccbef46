"""Settings that cannot work are refused before any work, with the cause."""

import pytest

from moe_core.bench import BenchSettings
from moe_core.bench.settings import read_settings


def test_flags_win_over_the_file(tmp_path):
    path = tmp_path / "run.yaml"
    text = (
        'batch_size: 2,4\r\nseq_len: ["3"]\r\nrun_times: "7"\r\neplb: [off, on]\r\ncompile: yes\r\n'
    )
    path.write_text(text, encoding="utf-8-sig")
    settings = read_settings(path, {"batch_size": "5", "run_times": None, "compile": False})
    assert settings.batch_shapes == [(5, 3)]
    assert (settings.run_times, settings.eplb, settings.compile) == (7, ("off", "on"), False)
    assert read_settings(path, {"tokens": "9"}).batch_shapes == [(1, 9)]


@pytest.mark.parametrize(
    ("given", "shapes"),
    [
        ({"tokens": (1, 8)}, [(1, 1), (1, 8)]),
        ({"tokens": (1, 8), "run_type": "GEN"}, [(1, 1), (8, 1)]),
        ({"batch_size": (2, 3), "run_type": "GEN"}, [(2, 1), (3, 1)]),
        ({"batch_size": 2}, [(2, 512)]),
        ({"batch_size": "2,3", "seq_len": "4,5"}, [(2, 4), (2, 5), (3, 4), (3, 5)]),
    ],
)
def test_batch_shapes(given, shapes):
    assert BenchSettings(**given).batch_shapes == shapes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize: 4", "unknown key batchsize; did you mean batch_size"),
        ("- 4", "must hold"),
        ("tokens: [1, many]", r"run.yaml: tokens: .*integer.*many"),
        ("tokens: []", "tokens"),
        ("tokens: [", "not usable YAML"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_settings(tmp_path / "run.yaml", {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tokens": "0"}, "--tokens: .*greater than or equal to 1"),
        ({"tokens": "4", "seq_len": "2"}, "not both"),
        ({"balance_ratio": "0.5"}, "needs balance_method"),
        ({"balance_method": "ImbalancedRanks"}, "needs a balance_ratio"),
        ({"balance_method": "ImbalancedRanks", "balance_ratio": "nan"}, "--balance-ratio"),
        ({"peers": "llama"}, "--peers: .*ggml"),
        ({"link_speed": "50"}, "needs scaled_from"),
        ({"num_slots": "40"}, "needs eplb on"),
        ({"output": ["table.xlsx"]}, "must end in"),
        ({"output": ["no/such/folder.json"]}, "folder that exists"),
        ({"ggml_library": "missing.so"}, "--ggml-library"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ValueError, match=message):
        read_settings(None, flags)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "granit"}, "none of granite-1b"),
        ({"model": "E=2,K=3,H=8,I=8"}, "K must be from 1 to 2"),
        ({"model": "E=4096,K=8,H=65536,I=65536"}, "GB are free"),
        ({"tokens": 2**31 - 1}, "GB are free"),
        ({"moe_ep_size": 2}, "number of ranks"),
        ({"backends": "AUTO,NOPE"}, "unknown moe_backend"),
        ({"backends": "MARLIN"}, "refused"),
        ({"formats": "unquantized,int3"}, "format 'int3'"),
        ({"formats": "unquantized,mxfp4", "model": "E=2,K=1,H=8,I=8"}, "divide by 32"),
        ({"cuda_graph": True}, "needs a CUDA device"),
        ({"eplb": "on", "num_slots": 4}, "cannot hold 8 experts"),
        ({"scaled_from": 2, "num_slots": 4}, "cannot hold 8 experts"),
        ({"scaled_from": 8, "balance_method": "ImbalancedRanks", "balance_ratio": 0}, "only 1"),
        ({"text_file": __file__}, "need a model with its weights"),
    ],
)
def test_an_impossible_run(bench, settings, message):
    steps = []
    with pytest.raises(ValueError, match=message):
        bench(lambda _, step: steps.append(step), **settings)
    assert not steps
