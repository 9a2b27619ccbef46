"""Finding a model's files: on a hub that this module serves, in its cache, and in subfolders."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download

from moe_core.checkpoint import load_moe_block
from moe_core.checkpoint.description import describe_files
from moe_core.checkpoint.files import CheckpointTensors, ModelFiles
from tests.checkpoint import tiny
from tests.checkpoint.test_dialects import quantize_experts
from tests.checkpoint.test_files import INDEX, output, shard
from tests.checkpoint.tiny import describe_model

NAME, NEW, OLD = "someone/tiny", "a" * 40, "b" * 40
QUANTIZATION = "hf_quant_config.json"


class Handler(BaseHTTPRequestHandler):
    """The server has `refs`, `folders` by commit, `failures` by file name, and `tokens` seen."""

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if not path.removeprefix("/api/models").startswith(f"/{NAME}/"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        hub.tokens.add(self.headers.get("Authorization"))
        kind, revision, *parts = path.partition(f"/{NAME}/")[2].split("/")
        commit, name = hub.refs.get(revision, revision), "/".join(parts)
        if (folder := hub.folders.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if name in hub.failures:
            return self.answer(hub.failures[name], {})
        if kind == "tree":
            paths = [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]
            listing = [{"type": "file", "path": p, "size": 1, "oid": commit} for p in paths]
            return self.answer(200, {}, json.dumps(listing).encode())
        if not (folder / name).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = (folder / name).read_bytes()
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": commit}
        return self.answer(200, headers, body)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        """Keeps the output quiet."""


@pytest.fixture
def hub(qwen, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.refs, server.folders = {"main": NEW}, {NEW: qwen}
    server.failures, server.tokens = {}, set()
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def go_offline(*downloaded):
    for name in downloaded:
        hf_hub_download(NAME, name)
    constants.HF_HUB_OFFLINE = True  # the fixture restores it


def quantize_beside_config(folder):
    quantize_experts(folder, "modelopt nvfp4")
    tiny.edit_config(folder, quantization_config=None)
    (folder / QUANTIZATION).write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))


def test_all_files_come_from_one_commit_and_subfolder(hub, qwen, tmp_path):
    old = shutil.copytree(qwen, tmp_path / "old" / "a" / "b")
    tiny.edit_config(old, num_experts_per_tok=1)
    (old / "tokenizer.json").write_text("old")
    (old.parent / "README.md").write_text("outside the subfolder")
    hub.refs["v1"], hub.folders[OLD] = OLD, tmp_path / "old"

    files = ModelFiles(NAME, revision="v1", subfolder="a/b", token="word", cache_dir=tmp_path / "c")
    hub.refs["v1"] = NEW
    assert files.folder.is_relative_to(tmp_path / "c")
    assert files.find("tokenizer.json").read_text() == "old"
    assert files.names() == sorted(path.name for path in old.iterdir())
    assert hub.tokens == {"Bearer word"}
    assert (
        transformers.AutoConfig.from_pretrained(NAME, **files.hub_options).num_experts_per_tok == 1
    )

    hub.tokens.clear()
    cached = ModelFiles(NAME, **files.hub_options | {"local_files_only": True})
    assert cached.names() == ["config.json", "tokenizer.json"]
    with pytest.raises(FileNotFoundError, match="not cached, and local_files_only is set"):
        CheckpointTensors(cached)
    assert not hub.tokens


@pytest.mark.parametrize("status", [403, 503])
def test_a_failed_request_is_no_absent_file(status, hub, qwen):
    quantize_beside_config(qwen)
    hub.failures = dict.fromkeys((QUANTIZATION, "adapter_config.json", ""), status)
    with pytest.raises(OSError, match=rf"{QUANTIZATION}.*could not be fetched.*{status}"):
        describe_model(NAME)
    hf_hub_download(NAME, "model.safetensors")
    with pytest.raises(OSError, match=rf"adapter_config\.json.*could not be fetched.*{status}"):
        ModelFiles(NAME).find("adapter_config.json")
    with pytest.raises(OSError, match=rf"list of files.*could not be fetched.*{status}"):
        ModelFiles(NAME).names()
    hub.failures = {}
    assert describe_model(NAME).problem().weight_format.name == "nvfp4"


def test_the_plain_404_of_a_mirror_is_an_absent_file(hub):
    hub.failures = {QUANTIZATION: 404}
    assert describe_model(NAME).problem().weight_format.name == "unquantized"


@pytest.mark.parametrize("downloaded", [[], ["model.safetensors"]], ids=["config", "and weights"])
def test_half_a_cache_does_not_look_unquantized(downloaded, hub, qwen):
    quantize_beside_config(qwen)
    go_offline("config.json", *downloaded)
    with pytest.raises(OSError, match=rf"{QUANTIZATION}.*could not be fetched: it is not cached"):
        describe_model(NAME)


def test_a_model_that_was_described_online_is_described_offline(hub):
    problem = describe_model(NAME).problem()
    go_offline()
    assert describe_model(NAME).problem() == problem
    assert not ModelFiles(NAME).has_tokenizer()
    with pytest.raises(OSError, match=r"generation_config\.json.*could not be fetched"):
        ModelFiles(NAME).find("generation_config.json")


def test_a_whole_download_works_offline(hub, qwen):
    expected = output(qwen)
    shard(qwen)
    go_offline(*(path.name for path in qwen.iterdir()))
    assert torch.equal(output(NAME), expected)
    files = ModelFiles(NAME)
    assert files.find("adapter_config.json") is None
    assert files.names() == sorted(path.name for path in qwen.iterdir())

    (files.folder / "second.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"second\.safetensors.*could not be fetched"):
        output(NAME)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (f"{NAME}@v1", {}, f"Give '{NAME}' and revision='v1'"),
        (f"{NAME}/int4", {}, f"give '{NAME}' and subfolder='int4'"),
        (NAME, {"revision": "v2"}, "has no revision 'v2'"),
        (NAME, {"subfolder": "int4"}, "tiny/int4 holds no model"),
        ("someone/other", {}, "the hub has no such model"),
    ],
)
def test_a_wrong_name_gets_the_true_cause(name, options, message, hub):
    with pytest.raises(FileNotFoundError, match=message):
        ModelFiles(name, **options)


def test_a_model_in_a_subfolder_is_pointed_out(hub, qwen, tmp_path):
    hub.folders[NEW] = repository = shutil.copytree(qwen, tmp_path / "repository" / "bf16").parent
    for name in (NAME, repository):
        with pytest.raises(FileNotFoundError, match="subfolders have one: 'bf16'"):
            ModelFiles(name)
        assert describe_files(ModelFiles(name, subfolder="bf16")).problem().num_experts == 3
        with pytest.raises(ValueError, match="lies outside"):
            ModelFiles(name, subfolder="../model")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_config_may_name_its_weights(is_sharded, qwen):
    expected, usual = output(qwen), INDEX if is_sharded else "model.safetensors"
    if is_sharded:
        shard(qwen)
    named = (qwen / usual).rename(qwen / usual.replace("model", "weights"))
    (qwen / "model.safetensors").write_text("some other file")
    tiny.edit_config(qwen, transformers_weights=named.name)
    assert torch.equal(output(qwen), expected)
    assert named in ModelFiles(qwen).paths()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../model.safetensors", "lies outside"),
        ("model.bin", "only safetensors"),
        ("other.safetensors", r"other\.safetensors is missing: transformers_weights"),
    ],
)
def test_weights_that_a_config_names_wrongly(name, message, qwen):
    tiny.edit_config(qwen, transformers_weights=name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_moe_block(qwen, 1)
