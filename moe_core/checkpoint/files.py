"""A model's files, in a folder or on the hub. Each is fetched and opened when first needed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from moe_core.config.files import read_json
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

from .gguf import GgufModel, is_gguf
from .tensor_file import read_header

ModelName = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_INDEX_SUFFIX = ".index.json"
_INDEX = _WEIGHTS + _INDEX_SUFFIX
# What we or transformers may read from a model's folder, beside the shards that the index lists.
_MODEL_FILES = (
    *(_WEIGHTS, _INDEX, "config.json", "*_config.json", "*.jinja", "*.model", "*.tiktoken"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.json", "tekken.json", "*-of-*.safetensors", "pytorch_model*"),
)


class NotFetchedError(FileNotFoundError):
    """A file is not cached, and the hub did not say whether the model has it."""

    def __init__(self, message: str, is_offline: bool = False) -> None:
        super().__init__(message)
        self.is_offline = is_offline  # as opposed to an error that the hub answered with


class ModelFiles:
    """`model` is a folder, a config file in one, a GGUF file or a hub name.

    Options are `from_pretrained`'s. `folder` holds config.json, or `gguf_file`. `hub_options` lead
    `from_pretrained` to that folder, and `load_options` lead `load_model` to the same model.
    """

    def __init__(
        self,
        model: ModelName,
        *,
        revision: str | None = None,
        subfolder: str = "",
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        gguf_file: str | None = None,
    ) -> None:
        self.name = os.fspath(model)
        parts = PurePath(subfolder or "").parts
        self.hub_options: dict[str, Any] = {
            "revision": revision,
            "subfolder": "/".join(parts),
            "token": token,
            "cache_dir": None if cache_dir is None else os.fspath(cache_dir),
            "local_files_only": local_files_only,
        }
        for argument, value in (("subfolder", subfolder), ("gguf_file", gguf_file)):
            if not _is_inside(value or ""):
                raise ValueError(f"{argument} {value!r} lies outside the model's folder")
        path, first = Path(self.name).expanduser(), gguf_file or "config.json"
        self.is_local = path.exists()
        # The other files beside a GGUF file may belong to any model.
        self._is_lone_file = self.is_local and is_gguf(path)
        if self._is_lone_file:
            if gguf_file:
                raise ValueError(f"{self.name} is a GGUF file itself: leave out gguf_file")
            self.folder, first = path.parent, path.name
        elif self.is_local and gguf_file:
            self.folder = path.joinpath(*parts)
            if not (self.folder / first).is_file():
                raise self.missing(first, "gguf_file names it")
        elif self.is_local:
            self.folder, first = (
                (config := _local_config(path.joinpath(*parts))).parent,
                config.name,
            )
        elif isinstance(model, os.PathLike) or self.name.startswith((".", "/", "~")):
            kind = "file" if is_gguf(path) else "folder"
            raise FileNotFoundError(f"model {self.name!r} not found: there is no such {kind}")
        elif is_gguf(path) and not gguf_file:
            raise FileNotFoundError(
                f"model {self.name!r} not found: there is no such file. "
                "For one on the hub, give the repository's name and gguf_file"
            )
        else:
            self.folder = self._download_first(first).parents[len(PurePath(first).parts) - 1]
            # A snapshot is named after its commit, so all files come from one revision.
            self.hub_options["revision"] = (self.folder / "_").parents[len(parts)].name
        self.config_path = self.folder / first
        self.load_options: dict[str, Any] = self.hub_options | {"gguf_file": gguf_file}
        self.gguf = None
        if gguf_file or self._is_lone_file:
            beside = PurePosixPath(first).with_name
            self.gguf = GgufModel(self.config_path, lambda name: self._fetch(str(beside(name))))
        self.origin = str(self.config_path if self.gguf else self.folder)  # names it in errors

    def config(self) -> Settings:
        if self.gguf is None:
            return read_settings(self.config_path)
        published = self.find("config.json")
        return self.gguf.config(None if published is None else read_settings(published))

    def tensors(self) -> Mapping[str, StoredTensor]:
        return CheckpointTensors(self) if self.gguf is None else self.gguf.tensors

    def fetch(self, name: str) -> Path | None:
        """A file of the model, or None if it certainly has none of that name."""
        return None if self._is_lone_file else self._fetch(name)

    def _fetch(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.is_local or self._is_known_absent(name):
            return None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, **self.hub_options))
        except errors.LocalEntryNotFoundError as error:
            if _status(error.__cause__) == 404:  # a mirror's, without the hub's own error code
                return None
            raise self._not_fetched(name, error.__cause__) from error
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise self._not_fetched(name, error) from error

    def find(self, name: str) -> Path | None:
        """As `fetch`, but offline a cache that has all weights is taken for the whole model.

        A download of a whole model leaves no record of the files that it does not have.
        """
        try:
            return self.fetch(name)
        except NotFetchedError as error:
            if error.is_offline and self.gguf:
                return None
            shards = set(self.cached_weight_map().values())
            if error.is_offline and shards and all((self.folder / s).is_file() for s in shards):
                return None
            raise

    def names(self, inner: str = "") -> list[str]:
        """The files directly in the model's folder, or in an `inner` one. Offline, those cached."""
        if self.is_local or (listed := self._hub_listing()) is None:
            names = [path.name for path in (self.folder / inner).glob("*") if path.is_file()]
        else:
            folder = PurePosixPath(self.hub_options["subfolder"], inner)
            names = [path.name for path in listed if path.parent == folder]
        return sorted(str(PurePosixPath(inner, name)) for name in names)

    def weight_files(self) -> tuple[str, ...]:
        """Where the weights may be, in order of preference: safetensors files or their indexes."""
        config = read_settings(self.config_path)
        if not config.has("transformers_weights"):
            return _WEIGHTS, _INDEX
        name = config.text("transformers_weights")
        if not name.endswith((".safetensors", f".safetensors{_INDEX_SUFFIX}")):
            raise config.error(f"transformers_weights is {name!r}: only safetensors files are read")
        if not _is_inside(name):
            raise config.error(f"transformers_weights {name!r} lies outside the model's folder")
        return (name,)

    def cached_weight_map(self) -> dict[str, str]:
        """Each tensor's file, as far as that is known without the hub. Otherwise it is empty."""
        for name in self.weight_files():
            if (path := self.folder / name).is_file():
                is_index = name.endswith(_INDEX_SUFFIX)
                return _read_index(path) if is_index else dict.fromkeys(read_header(path), name)
        return {}

    def has_tokenizer(self) -> bool:
        in_gguf = self.gguf is not None and self.gguf.metadata.has("tokenizer.ggml.tokens")
        return in_gguf or self.has_tokenizer_files()

    def has_tokenizer_files(self) -> bool:
        """Offline, whether they are cached."""
        names = ("tokenizer.json",) if self.gguf else ("tokenizer_config.json", "tokenizer.json")
        if self._is_lone_file:
            return False
        if any((self.folder / name).is_file() for name in names):
            return True
        try:
            return any(map(self.fetch, names))
        except NotFetchedError as error:
            if error.is_offline:
                return False
            raise

    def paths(self) -> list[Path]:
        """The model's own files on disk. Others in its folder, such as results, are left out."""
        if self.gguf is not None:
            return self.gguf.paths
        paths = [path for pattern in _MODEL_FILES for path in self.folder.glob(pattern)]
        with suppress(OSError, ValueError):  # a damaged index is reported when weights are read
            for name in self.weight_files():
                if (path := self.folder / name).is_file():
                    shards = {*_read_index(path).values()} if name.endswith(_INDEX_SUFFIX) else ()
                    paths += (self.folder / file for file in (name, *shards))
        return [self.config_path, *paths]

    def missing(self, name: str, what: str) -> FileNotFoundError:
        fetched = "" if self.is_local else f" and could not be downloaded from {self.name}"
        return FileNotFoundError(f"{self.folder / name} is missing{fetched}: {what}")

    def _is_known_absent(self, name: str) -> bool:
        """The cache remembers what the hub said a commit does not have."""
        from huggingface_hub import try_to_load_from_cache

        options = self.hub_options
        file = str(PurePosixPath(options["subfolder"], name))
        found = try_to_load_from_cache(self.name, file, options["cache_dir"], options["revision"])
        return found is not None and not isinstance(found, str)

    def _not_fetched(self, name: str, cause: BaseException | None) -> NotFetchedError:
        start = f"{name} of {self.name} could not be fetched"
        if status := _status(cause):
            return NotFetchedError(f"{start}: the hub answered with status {status}")
        return NotFetchedError(f"{start}: it is not cached, and {self._why_offline()}", True)

    def _why_offline(self) -> str:
        is_chosen = self.hub_options["local_files_only"]
        return "local_files_only is set" if is_chosen else "the hub is out of reach"

    def _hub_listing(self) -> list[PurePosixPath] | None:
        """All files of the repository, or None offline."""
        from huggingface_hub import HfApi, errors

        options = self.hub_options
        if options["local_files_only"]:
            return None
        try:
            api = HfApi(token=options["token"])
            listed = api.list_repo_files(self.name, revision=options["revision"])
        except errors.HfHubHTTPError as error:
            raise self._not_fetched("the list of files", error) from error
        except Exception as error:
            # Which HTTP client raises, and so the class of its errors, varies with the hub library.
            bases = {base.__name__ for base in type(error).__mro__}
            if isinstance(error, OSError) or "TransportError" in bases:
                return None
            raise
        return list(map(PurePosixPath, listed))

    def _download_first(self, name: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        revision = self.hub_options["revision"]
        try:
            return Path(hf_hub_download(self.name, name, **self.hub_options))
        except errors.GatedRepoError:
            raise PermissionError(
                f"model {self.name!r} is gated: accept its terms on the hub, then run hf auth login"
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"model {self.name!r} has no revision {revision!r}") from None
        except errors.LocalEntryNotFoundError as error:
            if (status := _status(error.__cause__)) not in (None, 404):
                raise self._not_fetched(name, error.__cause__) from error
            file = PurePosixPath(self.hub_options["subfolder"], name)
            at = f" at revision {revision!r}" if revision else ""
            hub = "the hub does not have it" if status else self._why_offline()
            cause = f"it is no folder, its {file} is not cached{at}, and {hub}"
        except errors.EntryNotFoundError:
            listed = []
            with suppress(NotFetchedError):  # the listing only adds a hint
                listed = self._hub_listing() or []
            where = PurePosixPath(self.name, self.hub_options["subfolder"])
            if name != "config.json":
                raise FileNotFoundError(f"{where} has no {name}{_gguf_hint(listed)}") from None
            raise _no_config(where, listed) from None
        except errors.HFValidationError:
            cause = _why_no_hub_name(self.name)
        except errors.HfHubHTTPError as error:
            if _status(error) not in (401, 404):
                raise self._not_fetched(name, error) from error
            cause = "it is no folder, and the hub has no such model, or it is private"
        raise FileNotFoundError(f"model {self.name!r} not found: {cause}")


def _status(error: BaseException | None) -> int | None:
    """The HTTP status, if the error is an answer of the hub."""
    from huggingface_hub import errors

    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _local_config(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"model {str(path)!r} not found: there is no such folder")
    if not (path / "config.json").is_file():
        raise _no_config(
            path, [p.relative_to(path) for p in (*path.glob("*/config.json"), *path.glob("*.gguf"))]
        )
    return path / "config.json"


def _no_config(where: PurePath, files: Sequence[PurePath]) -> FileNotFoundError:
    subfolders = [file.parent for file in files if file.name == "config.json"]
    names = ", ".join(repr(str(folder)) for folder in sorted(subfolders)[:8])
    hint = f". These subfolders have one: {names}" if names else _gguf_hint(files)
    return FileNotFoundError(f"{where} holds no model: config.json is missing{hint}")


def _gguf_hint(files: Sequence[PurePath]) -> str:
    names = ", ".join(repr(str(file)) for file in sorted(files) if file.suffix == ".gguf")
    return f". gguf_file can name one of these: {names:.600}" if names else ""


def _why_no_hub_name(name: str) -> str:
    repository, at, revision = name.partition("@")
    if at:
        return f"a revision is no part of the name. Give {repository!r} and revision={revision!r}"
    if len(parts := name.split("/", 2)) == 3 and parts[2] and ":" not in name:
        return (
            "it is no folder, and a subfolder is no part of a hub name. "
            f"For one, give {'/'.join(parts[:2])!r} and subfolder={parts[2]!r}"
        )
    return "it is no folder, and no hub name such as 'owner/model'"


def _is_inside(name: str) -> bool:
    # Links are not resolved, since those of a hub cache do lead out of the folder.
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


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
        names = files.weight_files()
        # What is cached comes first: offline, nothing may say that the other file does not exist.
        cached = (name for name in names if (files.folder / name).is_file())
        self._source = next(cached, "") or next(filter(files.fetch, names), "")
        if not self._source:
            also = f"so is {names[1]}, and only safetensors files are read" if names[1:] else ""
            raise files.missing(names[0], also or "transformers_weights in the config names it")
        if self._source.endswith(_INDEX_SUFFIX):
            self._shard_of = _read_index(files.folder / self._source)
        else:
            self._shard_of = dict.fromkeys(self._header(self._source), self._source)

    def __getitem__(self, key: str) -> StoredTensor:
        shard = self._shard_of[key]
        if key not in (header := self._header(shard)):
            path = self._files.folder / shard
            raise ValueError(f"{path} is missing {key}, which {self._source} lists")
        return header[key]

    def __contains__(self, key: object) -> bool:
        return key in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)

    def _header(self, shard: str) -> dict[str, StoredTensor]:
        if shard not in self._headers:
            if (path := self._files.fetch(shard)) is None:
                raise self._files.missing(shard, f"it is a shard that {self._source} lists")
            self._headers[shard] = read_header(path)
        return self._headers[shard]


def _read_index(path: Path) -> dict[str, str]:
    weight_map = read_settings(path).section("weight_map")
    if not weight_map.values:
        raise ValueError(f"{path}: weight_map is missing or empty")
    shard_of = {key: weight_map.text(key) for key in weight_map.values}
    for shard in set(shard_of.values()):
        if not _is_inside(shard):
            raise ValueError(f"{path}: the shard {shard!r} lies outside the checkpoint's folder")
    return shard_of
