"""A model's files, in a folder or on the hub. Each is fetched and opened when first needed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from moe_core.config.files import read_json
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

from .tensor_file import read_header

ModelName = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# What we or transformers may read from a model's folder, beside the shards that the index lists.
_MODEL_FILES = (
    *(_WEIGHTS, _INDEX, "config.json", "*_config.json", "*.jinja", "*.model", "*.tiktoken"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.json", "tekken.json", "*-of-*.safetensors", "pytorch_model*"),
)


class ModelFiles:
    """`model` is a folder, a config file in one, or a hub name."""

    def __init__(self, model: ModelName) -> None:
        self.name = os.fspath(model)
        path = Path(self.name).expanduser()
        self.is_local = path.exists()
        if self.is_local:
            self.config_path = path / "config.json" if path.is_dir() else path
            if not self.config_path.is_file():
                raise FileNotFoundError(f"{path} holds no model: config.json is missing")
        elif isinstance(model, os.PathLike) or self.name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"model {self.name!r} not found: there is no such folder")
        else:
            self.config_path = self._download_config()
        self.folder = self.config_path.parent

    def find(self, name: str) -> Path | None:
        """A file of the model, or None if it has none of that name."""
        if (self.folder / name).is_file():
            return self.folder / name
        if self.is_local:
            return None
        from huggingface_hub import errors, hf_hub_download

        try:
            # A snapshot is named after its commit, so all files come from one revision.
            return Path(hf_hub_download(self.name, name, revision=self.folder.name))
        except errors.EntryNotFoundError:
            return None

    def has_tokenizer(self) -> bool:
        return any(map(self.find, ("tokenizer_config.json", "tokenizer.json")))

    def paths(self) -> list[Path]:
        """The model's own files on disk. Others in its folder, such as results, are left out."""
        paths = [path for pattern in _MODEL_FILES for path in self.folder.glob(pattern)]
        with suppress(OSError, ValueError):  # a damaged index is reported when weights are read
            paths += (self.folder / name for name in {*_read_index(self.folder / _INDEX).values()})
        return [self.config_path, *paths]

    def missing(self, name: str, what: str) -> FileNotFoundError:
        fetched = "" if self.is_local else f" and could not be downloaded from {self.name}"
        return FileNotFoundError(f"{self.folder / name} is missing{fetched}: {what}")

    def _download_config(self) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, "config.json"))
        except errors.GatedRepoError:
            raise PermissionError(
                f"model {self.name!r} is gated: accept its terms on the hub, then run hf auth login"
            ) from None
        except errors.LocalEntryNotFoundError:
            cause = "it is not cached, and the hub is out of reach or does not have it"
        except (errors.HfHubHTTPError, errors.HFValidationError):
            cause = "and the hub has no such model, or it is private"
        raise FileNotFoundError(f"model {self.name!r} not found: it is no folder, {cause}")


def read_settings(path: Path) -> Settings:
    values = read_json(path)
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return Settings(values, str(path))


class CheckpointTensors(Mapping[str, StoredTensor]):
    """Every tensor of a single or a sharded checkpoint, by name."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        if files.find(_WEIGHTS):
            self._shard_of = dict.fromkeys(self._header(_WEIGHTS), _WEIGHTS)
        elif index := files.find(_INDEX):
            self._shard_of = _read_index(index)
        else:
            raise files.missing(_WEIGHTS, f"so is {_INDEX}, and only safetensors files are read")

    def __getitem__(self, key: str) -> StoredTensor:
        shard = self._shard_of[key]
        if key not in (header := self._header(shard)):
            raise ValueError(f"{self._files.folder / shard} is missing {key}, which {_INDEX} lists")
        return header[key]

    def __contains__(self, key: object) -> bool:
        return key in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)

    def _header(self, shard: str) -> dict[str, StoredTensor]:
        if shard not in self._headers:
            if (path := self._files.find(shard)) is None:
                raise self._files.missing(shard, f"it is a shard that {_INDEX} lists")
            self._headers[shard] = read_header(path)
        return self._headers[shard]


def _read_index(path: Path) -> dict[str, str]:
    weight_map = read_settings(path).section("weight_map")
    if not weight_map.values:
        raise ValueError(f"{path}: weight_map is missing or empty")
    shard_of = {key: weight_map.text(key) for key in weight_map.values}
    for shard in set(shard_of.values()):
        # Links are not resolved, since those of a hub cache do lead out of the folder.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{path}: the shard {shard!r} lies outside the checkpoint's folder")
    return shard_of
