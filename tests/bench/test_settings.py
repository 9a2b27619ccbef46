"""Settings that cannot work are refused before any work, with the cause."""

import pytest

from moe_core import QuantConfig
from moe_core.bench import BenchSettings
from moe_core.bench.model import parse_format
from moe_core.bench.settings import batch_shapes, read_settings


def test_flags_win_over_the_file(tmp_path):
    path = tmp_path / "run.yaml"
    text = (
        'batch_size: 2,4\r\nseq_len: ["3"]\r\nrun_times: "7"\r\neplb: [off, on]\r\ncompile: yes\r\n'
    )
    path.write_text(text, encoding="utf-8-sig")
    settings = read_settings(path, {"batch_size": "5", "run_times": None, "compile": False})
    assert batch_shapes(settings) == [(5, 3)]
    assert (settings.run_times, settings.eplb, settings.compile) == (7, ("off", "on"), False)
    assert batch_shapes(read_settings(path, {"tokens": "9"})) == [(1, 9)]


def test_names_are_read_in_any_letter_case():
    typed = {"run_type": "gen", "balance_method": "balanced", "peers": "None", "dtype": "BF16"}
    exact = {"run_type": "GEN", "balance_method": "Balanced", "peers": ()}
    assert read_settings(None, typed) == BenchSettings(**exact)
    assert parse_format("INT4:Int8") == (parse_format("int4")[0], "int8")
    assert parse_format("FP8") == QuantConfig("FP8").formats() != parse_format("fp8")
    assert (parse_format("NVFP4")[1], parse_format("nvfp4")[1]) == ("nvfp4", None)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "text").touch()
    (tmp_path / "run.yaml").write_text("model: mine\ntext_file: text\noutput: [a.csv]")
    expected = BenchSettings(
        model=tmp_path / "mine", text_file=tmp_path / "text", output=tmp_path / "a.csv"
    )
    assert read_settings(tmp_path / "run.yaml", {}) == expected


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
    assert batch_shapes(BenchSettings(**given)) == shapes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize: 4", r"unknown key batchsize \(did you mean batch_size"),
        ("tokens: yes", "tokens must be an integer"),
        ("compile: maybe", "compile must be true or false"),
        ("- 4", "must hold"),
        ("tokens: [1, many]", r"run.yaml: tokens must be an integer, got 'many'"),
        ("tokens: []", "tokens"),
        ("run_times:", "run_times must be an integer, got nothing"),
        ("model: ' '", "model is blank"),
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
        ({"tokens": "0"}, "--tokens must be from 1"),
        ({"tokens": True}, "--tokens must be an integer"),
        ({"tokens": 2.5}, "--tokens must be an integer"),
        ({"tokens": "4", "seq_len": "2"}, "not both"),
        ({"balance_ratio": "0.5"}, "needs balance_method"),
        ({"balance_method": "ImbalancedRanks"}, "needs a balance_ratio"),
        ({"balance_method": "ImbalancedRanks", "balance_ratio": "nan"}, "--balance-ratio"),
        ({"peers": "llama"}, "--peers 'llama' .*ggml"),
        ({"link_speed": "50"}, "needs scaled_from"),
        ({"num_slots": "40"}, "needs eplb on"),
        ({"output": ["table.xlsx"]}, "must end in"),
        ({"output": ["no/such/folder.json"]}, "folder that exists"),
        ({"profile": __file__, "text_file": __file__}, "would be overwritten"),
        ({"profile": "a.json", "output": ["a.json"]}, "a file of their own"),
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
        ({"balance_method": "ImbalancedRanks", "balance_ratio": 0}, "several ranks"),
        ({"text_file": __file__}, "need a model with its weights"),
    ],
)
def test_an_impossible_run(bench, settings, message):
    steps = []
    with pytest.raises(ValueError, match=message):
        bench(lambda _, step: steps.append(step), **settings)
    assert not steps
