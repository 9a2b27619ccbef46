"""What a benchmark run is asked to do."""

# ruff: noqa: RUF009  (`_setting` returns a `field`)

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from ..config.dtypes import checked_dtype, dtype_name
from ..config.files import PLOT_SUFFIXES, check_output, named_in, read_yaml
from ..config.limits import MAX_LAYERS
from ..config.schema import unknown_key
from .peers import PEER_NAMES
from .routing import BalanceMethod
from .values import Reader, integer, list_of, new_file, number, old_file, one_of, switch, text

EplbMode = Literal["off", "count", "on"]

_DEFAULT_TOKENS = (1, 8, 64, 512)
_MOST_RANKS = 4096
_OUTPUT_SUFFIXES = (".json", ".csv", *PLOT_SUFFIXES)


def _setting(read: Reader, default: object = None) -> Any:
    return field(default=default, metadata={"read": read})


def _dtype_name(value: object) -> str:
    return dtype_name(checked_dtype(str(value)))


def _outputs(value: object) -> tuple[Path, ...]:
    paths = tuple(map(new_file, value if isinstance(value, list | tuple) else [value]))
    for path in paths:
        if path.suffix.lower() not in _OUTPUT_SUFFIXES:
            raise ValueError(f"{path} must end in one of {', '.join(_OUTPUT_SUFFIXES)}")
    return paths


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Each field is a flag of `moe-core bench` and a key of its YAML file: docs/benchmark.md.

    A field also takes the text that its flag does.
    """

    model: str = _setting(text, "ibm-granite/granite-3.1-1b-a400m-instruct")
    layer_indices: Sequence[int] | None = _setting(list_of(integer(0, MAX_LAYERS)))
    load_format: Literal["AUTO", "DUMMY"] = _setting(one_of("AUTO", "DUMMY"), "AUTO")
    formats: Sequence[str] | None = _setting(list_of(text))
    dtype: str = _setting(_dtype_name, "bfloat16")
    device: Literal["cpu", "cuda"] | None = _setting(one_of("cpu", "cuda"))
    threads: int | None = _setting(integer(most=4096))

    run_type: Literal["CTX", "GEN"] = _setting(one_of("CTX", "GEN"), "CTX")
    tokens: Sequence[int] | None = _setting(list_of(integer()))
    batch_size: Sequence[int] | None = _setting(list_of(integer()))
    seq_len: Sequence[int] | None = _setting(list_of(integer()))

    balance_method: BalanceMethod = _setting(one_of(*get_args(BalanceMethod)), "NotModified")
    balance_ratio: Sequence[float] | None = _setting(list_of(number(most=1)))
    replay_file: Path | None = _setting(old_file)
    record_file: Path | None = _setting(new_file)
    text_file: Path | None = _setting(old_file)

    backends: Sequence[str] = _setting(list_of(text), ("AUTO",))
    tuning_file: Path | None = _setting(old_file)
    moe_max_num_tokens: int | None = _setting(integer())
    use_low_precision_moe_combine: bool = _setting(switch, False)
    cuda_graph: bool = _setting(switch, False)
    compile: bool = _setting(switch, False)
    peers: Sequence[str] | None = _setting(list_of(one_of(*PEER_NAMES), may_be_none=True))
    vllm_library: Path | None = _setting(old_file)
    ggml_library: Path | None = _setting(old_file)

    moe_ep_size: int | None = _setting(integer())
    moe_tp_size: int | None = _setting(integer())
    enable_attention_dp: bool = _setting(switch, False)
    communication_method: str | None = _setting(text)
    eplb: Sequence[EplbMode] | None = _setting(list_of(one_of(*get_args(EplbMode))))
    num_slots: int | None = _setting(integer(most=2 * _MOST_RANKS))
    scaled_from: Sequence[int] | None = _setting(list_of(integer(2, _MOST_RANKS)))
    link_speed: float | None = _setting(number(least=0.001))

    run_times: int = _setting(integer(), 20)
    max_seconds: float = _setting(number(), 1.0)
    output: Sequence[Path] = _setting(_outputs, ())
    profile: Path | None = _setting(new_file)

    def __post_init__(self) -> None:
        for name in _FIELDS:
            object.__setattr__(self, name, _read(name, getattr(self, name), where=name))
        self._refuse_what_would_be_ignored()
        outputs = [path for path in (*self.output, self.profile, self.record_file) if path]
        for path in outputs:
            check_output(path, Path(self.model), self.replay_file, self.text_file, self.tuning_file)
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise ValueError("each output, the profile and record_file need a file of their own")

    def _refuse_what_would_be_ignored(self) -> None:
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
            "scaled_from takes eplb off or on": self.scaled_from and "count" in eplb_modes(self),
            "num_slots needs eplb on": self.num_slots and "on" not in eplb_modes(self),
        }
        for message, applies in conflicts.items():
            if applies:
                raise ValueError(message)


_FIELDS = {setting.name: setting for setting in fields(BenchSettings)}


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
    return {name for name, own in _FIELDS.items() if getattr(settings, name) != own.default}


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
    return BenchSettings(**(_read_file(config, replaced) if config else {}), **given)


def _read_file(config: Path, replaced: set[str]) -> dict[str, Any]:
    saved = read_yaml(config) or {}
    if not isinstance(saved, dict):
        raise ValueError(f"{config} must hold `key: value` lines")
    if unknown := [key for key in saved if key not in _FIELDS]:
        raise ValueError(f"{config}: {unknown_key(str(unknown[0]), _FIELDS)}")
    return {
        name: _read(name, _located(config, name, value), where=f"{config}: {name}")
        for name, value in saved.items()
        if name not in replaced
    }


def _located(config: Path, name: str, value: object) -> object:
    if isinstance(value, list):
        return [_located(config, name, item) for item in value]
    if not isinstance(value, str):
        return value
    is_path = _FIELDS[name].metadata["read"] in (old_file, new_file, _outputs)
    is_local_model = name == "model" and named_in(config, value).exists()
    return named_in(config, value) if is_path or is_local_model else value


def _read(name: str, value: object, *, where: str) -> Any:
    if value is None and _FIELDS[name].default is None:
        return None
    try:
        return _FIELDS[name].metadata["read"](value)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
