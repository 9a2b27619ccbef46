"""What a benchmark run is asked to do."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    NonNegativeInt,
    ValidationError,
    model_validator,
)

from ..config.files import read_yaml
from ..layer.blueprint import checked_dtype
from .routing import BalanceMethod

_T = TypeVar("_T")
_DEFAULT_TOKENS = (1, 8, 64, 512)
_MOST_RANKS = 4096
OUTPUT_SUFFIXES = (".json", ".csv", ".png", ".svg", ".pdf")


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [] if value == "none" else [part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple | range) else [value]


def _one_or_more(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _switches(value: object) -> object:
    """YAML reads a bare on or off as a boolean."""
    names: dict[object, str] = {True: "on", False: "off"}
    items = _as_list(value)
    return [names[i] if isinstance(i, bool) else i for i in items]  # type: ignore[attr-defined]


def _distinct(values: tuple[_T, ...]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(values))


def _dtype_name(name: str) -> str:
    return str(checked_dtype(name)).removeprefix("torch.")


def _writable(path: Path) -> Path:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{path} must be a file in a folder that exists")
    return path


Count = Annotated[int, Field(ge=1, lt=2**31)]
List = Annotated[tuple[_T, ...], BeforeValidator(_as_list), AfterValidator(_distinct)]
Sweep = Annotated[List[_T], Field(min_length=1)]
NewFile = Annotated[Path, AfterValidator(_writable)]
EplbMode = Literal["off", "count", "on"]
Peer = Literal[
    "plugin",
    "eager",
    "grouped_mm",
    "batched_mm",
    "vllm",
    "ggml",
    "ggml_repacked",
    "flashinfer",
    "sonicmoe",
]


class BenchSettings(BaseModel):
    """Each field is a flag of `moe-core bench` and a key of its YAML file: docs/benchmark.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct"
    layer_indices: Sweep[NonNegativeInt] | None = None
    load_format: Literal["AUTO", "DUMMY"] = "AUTO"
    formats: Sweep[str] | None = None
    dtype: Annotated[str, AfterValidator(_dtype_name)] = "bfloat16"
    device: Literal["cpu", "cuda"] | None = None
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None

    run_type: Literal["CTX", "GEN"] = "CTX"
    tokens: Sweep[Count] | None = None
    batch_size: Sweep[Count] | None = None
    seq_len: Sweep[Count] | None = None

    balance_method: BalanceMethod = "NotModified"
    balance_ratio: Sweep[Annotated[float, Field(ge=0, le=1)]] | None = None
    replay_file: FilePath | None = None
    record_file: NewFile | None = None
    text_file: FilePath | None = None

    backends: Sweep[str] = ("AUTO",)
    tuning_file: FilePath | None = None
    moe_max_num_tokens: Count | None = None
    use_low_precision_moe_combine: bool = False
    cuda_graph: bool = False
    compile: bool = False
    peers: List[Peer] | None = None
    vllm_library: FilePath | None = None
    ggml_library: FilePath | None = None

    moe_ep_size: Count | None = None
    moe_tp_size: Count | None = None
    enable_attention_dp: bool = False
    communication_method: str | None = None
    eplb: Annotated[Sweep[EplbMode], BeforeValidator(_switches)] | None = None
    num_slots: Annotated[int, Field(ge=1, le=2 * _MOST_RANKS)] | None = None
    scaled_from: Sweep[Annotated[int, Field(ge=2, le=_MOST_RANKS)]] | None = None
    link_speed: Annotated[float, Field(gt=0)] | None = None

    run_times: Count = 20
    max_seconds: Annotated[float, Field(ge=0)] = 1.0
    output: Annotated[tuple[NewFile, ...], BeforeValidator(_one_or_more)] = ()
    profile: NewFile | None = None

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        is_imbalanced = self.balance_method.startswith("Imbalanced")
        has_layout = self.moe_ep_size or self.moe_tp_size or self.communication_method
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
            "link_speed needs scaled_from": self.link_speed and not self.scaled_from,
            "scaled_from imitates expert parallelism with all-to-all, and takes no other layout": (
                self.scaled_from and has_layout
            ),
            "scaled_from takes no peers": self.scaled_from and self.peers,
            "scaled_from takes eplb off or on": self.scaled_from and "count" in self.eplb_modes,
            "num_slots needs eplb on": self.num_slots and "on" not in self.eplb_modes,
            f"an output must end in one of {', '.join(OUTPUT_SUFFIXES)}": any(
                path.suffix.lower() not in OUTPUT_SUFFIXES for path in self.output
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise ValueError(message)
        return self

    @property
    def eplb_modes(self) -> tuple[EplbMode, ...]:
        return self.eplb or (("off", "on") if self.scaled_from else ("off",))

    @property
    def batch_shapes(self) -> list[tuple[int, int]]:
        """(sequences, tokens of each) on one rank."""
        if not self.batch_size and not self.seq_len:
            tokens = self.tokens or _DEFAULT_TOKENS
            return [(1, count) if self.run_type == "CTX" else (count, 1) for count in tokens]
        lengths = self.seq_len or ((_DEFAULT_TOKENS[-1],) if self.run_type == "CTX" else (1,))
        return [(size, length) for size in self.batch_size or (1,) for length in lengths]


def read_settings(config: Path | None, flags: Mapping[str, Any]) -> BenchSettings:
    """Settings from a YAML file, if any, under those flags that are not None."""
    saved = (read_yaml(config) or {}) if config else {}
    if not isinstance(saved, dict):
        raise ValueError(f"{config} must hold `key: value` lines")
    known = BenchSettings.model_fields
    for key in saved:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise ValueError(f"{config}: unknown key {key}{hint}")
    given = {key: value for key, value in flags.items() if value is not None}
    # These say the same thing in two ways, so a flag for one overrides the file's other.
    for ours, theirs in (("tokens", "batch_size"), ("tokens", "seq_len")):
        if ours in given or theirs in given:
            saved.pop(theirs if ours in given else ours, None)
    try:
        return BenchSettings.model_validate(saved | given)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise ValueError(message) from None
        key = str(first["loc"][0])
        where = f"--{key.replace('_', '-')}" if key in given else f"{config}: {key}"
        raise ValueError(f"{where}: {message} (got {first['input']!r:.80})") from None
