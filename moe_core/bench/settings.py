"""What a benchmark run is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import torch

from ..config.dtypes import checked_dtype, dtype_name
from ..config.files import PLOT_SUFFIXES, check_output, named_in, read_yaml
from ..config.limits import MAX_LAYERS, MAX_SLOTS
from ..config.memory import checked_amount
from ..config.schema import between, errors_about, hints_of, match_choice, parse
from .peers import PEER_NAMES
from .routing import BalanceMethod

EplbMode = Literal["off", "count", "on"]

_DEFAULT_TOKENS = (1, 8, 64, 512)
_OUTPUT_SUFFIXES = (".json", ".csv", *PLOT_SUFFIXES)
_INPUT_FILES = (
    "replay_file",
    "text_file",
    "tuning_file",
    "vllm_library",
    "ggml_library",
    "kt_library",
)


def _existing(name: str, path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{name}: there is no file {path}")
    return path


def _dtype_name(name: str, text: str) -> str:
    with errors_about(name):
        return dtype_name(checked_dtype(text))


_Count = Annotated[int, between(1, 2**31 - 1)]
_InputFile = Annotated[Path, _existing]
_Peer = Annotated[str, lambda name, text: match_choice(name, text, PEER_NAMES, any_case=True)]


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Each field is a flag of `moe-core bench` and a key of its YAML file: docs/benchmark.md.

    A field also takes the text that its flag does.
    """

    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct"
    revision: str | None = None
    gguf_file: str | None = None
    layer_indices: Sequence[Annotated[int, between(0, MAX_LAYERS)]] | None = None
    load_format: Literal["AUTO", "DUMMY"] = "AUTO"
    formats: Sequence[str] | None = None
    dtype: Annotated[str, _dtype_name] = "bfloat16"
    device: Literal["cpu", "cuda"] | None = None
    threads: Annotated[int, between(1, 4096)] | None = None

    run_type: Literal["CTX", "GEN"] = "CTX"
    tokens: Sequence[_Count] | None = None
    batch_size: Sequence[_Count] | None = None
    seq_len: Sequence[_Count] | None = None

    balance_method: BalanceMethod = "NotModified"
    balance_ratio: Sequence[Annotated[float, between(0, 1)]] | None = None
    replay_file: _InputFile | None = None
    record_file: Path | None = None
    text_file: _InputFile | None = None

    backends: Sequence[str] = ("AUTO",)
    tuning_file: _InputFile | None = None
    moe_max_num_tokens: _Count | None = None
    expert_memory: Annotated[int | str, checked_amount] | None = None
    use_low_precision_moe_combine: bool = False
    cuda_graph: bool = False
    compile: bool = False
    backward: bool = False
    peers: Sequence[_Peer] | None = None
    vllm_library: _InputFile | None = None
    ggml_library: _InputFile | None = None
    kt_library: _InputFile | None = None

    moe_ep_size: _Count | None = None
    moe_tp_size: _Count | None = None
    enable_attention_dp: bool = False
    communication_method: str | None = None
    eplb: Sequence[EplbMode] | None = None
    num_slots: Annotated[int, between(1, MAX_SLOTS)] | None = None
    scaled_from: Sequence[Annotated[int, between(2, 4096)]] | None = None
    link_speed: Annotated[float, between(0.001, 10**9)] | None = None

    run_times: _Count = 20
    max_seconds: Annotated[float, between(0, 10**9)] = 1.0
    output: Sequence[Path] = ()
    profile: Path | None = None

    def __post_init__(self) -> None:
        for name in _HINTS:
            object.__setattr__(self, name, _read(name, getattr(self, name), where=name))
        self._refuse_what_would_be_ignored()
        outputs = output_files(self)
        for path in outputs:
            check_output(path, Path(self.model), *(getattr(self, name) for name in _INPUT_FILES))
            if path in self.output and path.suffix.lower() not in _OUTPUT_SUFFIXES:
                raise ValueError(f"output {path} must end in one of {', '.join(_OUTPUT_SUFFIXES)}")
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise ValueError("each output, the profile and record_file need a file of their own")

    def _refuse_what_would_be_ignored(self) -> None:
        is_imbalanced = self.balance_method.startswith("Imbalanced")
        has_layout = self.moe_ep_size or self.moe_tp_size or self.communication_method
        plots = (path.suffix.lower() in PLOT_SUFFIXES for path in self.output)
        not_replayed = self.scaled_from, self.peers, self.eplb, self.profile, *plots
        not_replayed += self.cuda_graph, self.compile, self.backward
        conflicts = {
            "give tokens, or batch_size and seq_len, not both": (
                self.tokens and (self.batch_size or self.seq_len)
            ),
            f"balance_method {self.balance_method} needs a balance_ratio": (
                is_imbalanced and not self.balance_ratio
            ),
            "balance_ratio needs balance_method ImbalancedRanks or ImbalancedExperts": (
                self.balance_ratio and not is_imbalanced
            ),
            "replay_file replaces the model's run, so text_file and record_file do not apply": (
                self.replay_file and (self.text_file or self.record_file)
            ),
            "a backward pass waits for the device, so cuda_graph cannot capture it": (
                self.backward and self.cuda_graph
            ),
            "scaled_from projects a forward pass, so backward does not apply": (
                self.backward and self.scaled_from
            ),
            "expert_memory replays one eager rank forward, with no peers, EPLB, plot or profile": (
                self.expert_memory is not None and (has_layout or any(not_replayed))
            ),
            "link_speed needs scaled_from": self.link_speed and not self.scaled_from,
            "scaled_from imitates expert parallelism with all-to-all, and takes no other layout": (
                self.scaled_from and has_layout
            ),
            "scaled_from takes no peers": self.scaled_from and self.peers,
            "scaled_from takes eplb off or on": self.scaled_from and "count" in eplb_modes(self),
            "num_slots needs eplb on": self.num_slots and "on" not in eplb_modes(self),
        }
        for message, applies in conflicts.items():
            if applies:
                raise ValueError(message)


_HINTS = hints_of(BenchSettings)
# For the settings that are lists, the annotation of one item.
_ITEM_HINTS = {
    name: get_args(option)[0]
    for name, hint in _HINTS.items()
    for option in (hint, *get_args(hint))
    if get_origin(option) is Sequence
}


def output_files(settings: BenchSettings) -> list[Path]:
    return [path for path in (*settings.output, settings.profile, settings.record_file) if path]


def eplb_modes(settings: BenchSettings) -> Sequence[EplbMode]:
    return settings.eplb or (("off", "on") if settings.scaled_from else ("off",))


def batch_shapes(settings: BenchSettings) -> list[tuple[int, int]]:
    """(sequences, tokens of each) on one rank."""
    is_context = settings.run_type == "CTX"
    if not settings.batch_size and not settings.seq_len:
        return [(1, n) if is_context else (n, 1) for n in settings.tokens or _DEFAULT_TOKENS]
    lengths = settings.seq_len or (_DEFAULT_TOKENS[-1] if is_context else 1,)
    return [(size, length) for size in settings.batch_size or (1,) for length in lengths]


def changed_settings(settings: BenchSettings) -> set[str]:
    return {own.name for own in fields(settings) if getattr(settings, own.name) != own.default}


def read_settings(config: Path | None, flags: Mapping[str, Any]) -> BenchSettings:
    """Settings from a YAML file, if any, under those flags that are not None."""
    given = {
        name: _read(name, value, where=f"--{name.replace('_', '-')}")
        for name, value in flags.items()
        if value is not None
    }
    replaced = set(given)
    # These say the same thing in two ways, so a flag for one overrides the file's other.
    if given.keys() & {"batch_size", "seq_len"}:
        replaced.add("tokens")
    if "tokens" in given:
        replaced |= {"batch_size", "seq_len"}
    settings = BenchSettings(**(_read_file(config, replaced) if config else {}), **given)
    for path in output_files(settings):
        check_output(path, config)
    return settings


def _read_file(config: Path, replaced: set[str]) -> dict[str, Any]:
    data = read_yaml(config) or {}
    with errors_about(config):
        saved = parse("", data, dict.fromkeys(_HINTS, object))
        return {
            name: _read(name, _located(config, name, value), where=name)
            for name, value in saved.items()
            if name not in replaced
        }


def _located(config: Path, name: str, value: object) -> object:
    """The value, with any path in it taken as relative to the file."""
    if isinstance(value, list):
        return [_located(config, name, item) for item in value]
    if not isinstance(value, str):
        return value
    is_path = name in (*_INPUT_FILES, "output", "profile", "record_file")
    is_local_model = name == "model" and named_in(config, value).exists()
    return named_in(config, value) if is_path or is_local_model else value


def _read(name: str, value: object, *, where: str) -> Any:
    """A list may be given as one item, or as text with commas. Its repeats are dropped."""
    if value is None or name not in _ITEM_HINTS:
        return _read_item(where, value, _HINTS[name])
    if isinstance(value, str) and name != "output":  # a file's name may hold a comma
        is_none = name == "peers" and value.lower() == "none"
        value = [] if is_none else [part.strip() for part in value.split(",")]
    given = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not given and name not in ("peers", "output"):
        raise ValueError(f"{where}: the list is empty")
    return tuple(dict.fromkeys(_read_item(where, item, _ITEM_HINTS[name]) for item in given))


def _read_item(where: str, value: object, hint: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError(f"{where} is blank")
    as_text = isinstance(value, bool | PathLike | torch.dtype)  # as text, True is no count
    return parse(where, str(value) if as_text else value, hint)
