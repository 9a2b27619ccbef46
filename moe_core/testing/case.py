"""One case: everything that decides a layer and its inputs, in a form that fits a command line."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any, cast

from moe_contracts import ActivationFormat, MoEProblem
from moe_core.config.limits import MAX_EXPERTS, MAX_WIDTH, check_size

from .catalog import (
    ACTIVATION_FORMATS,
    ACTIVATIONS,
    DTYPES,
    FORMATS,
    ID_PATTERNS,
    ROUTINGS,
    base_name,
)

MAX_RANKS = 16
_MAX_TOKENS = _MAX_CALLS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Case:
    """An empty string or a zero leaves that option off.

    >>> str(Case.parse("dtype=fp16, bias, tokens=7"))
    'dtype=fp16,bias,tokens=7'
    """

    dtype: str = "bf16"
    format: str = "unquantized"
    activation_format: str = ""
    activation: str = "swiglu"
    bias: bool = False
    experts: int = 5
    top_k: int = 3
    hidden: int = 64
    width: int = 96
    tokens: int = 13
    ids: str = "distinct"
    routing: str = ""
    magnitude: int = 1  # of the inputs, and so of gate and up
    weight_on_input: bool = False
    output_dtype: str = ""
    chunk: int = 0
    warm_up: int = 0  # calls before the check changes weights or inputs
    compiled: bool = False
    eplb: bool = False
    backward: bool = False
    adapters: bool = False
    cached: bool = False  # with fewer slots than experts
    block: bool = False  # behind a router, as `load_moe_block` has it
    ranks: int = 1
    tp: int = 1
    dp: bool = False
    dp_padding: bool = False
    strategy: str = ""
    fp8_combine: bool = False
    variant: str = ""  # its meaning is the check's own
    seed: int = 0

    def __post_init__(self) -> None:
        names: dict[str, Collection[str]] = {
            "dtype": DTYPES,
            "format": FORMATS,
            "activation_format": ("", *ACTIVATION_FORMATS),
            "activation": ACTIVATIONS,
            "ids": ID_PATTERNS,
            "routing": ("", *ROUTINGS),
            "output_dtype": ("", *DTYPES),
        }
        for name, known in names.items():
            if (value := getattr(self, name)) not in known:
                raise ValueError(
                    f"{name} is one of {', '.join(filter(None, known))}, not {value!r}"
                )
        check_size("experts", self.experts, MAX_EXPERTS)
        check_size("top_k", self.top_k, 1 if self.weight_on_input else self.experts)
        check_size("tokens", self.tokens, _MAX_TOKENS, least=0)
        check_size("chunk", self.chunk, _MAX_TOKENS, least=0)
        check_size("warm_up", self.warm_up, _MAX_CALLS, least=0)
        check_size("magnitude", self.magnitude, 1024)
        check_size("seed", self.seed, 2**31, least=0)
        multiple = FORMATS[self.format].input_multiple
        for name, size in (("hidden", self.hidden), ("width", self.width)):
            check_size(name, size, MAX_WIDTH)
            if size % multiple:
                raise ValueError(f"{self.format} needs {name} to divide by {multiple}, got {size}")
        if self.block and (self.output_dtype or not self.routing):
            raise ValueError("block needs a routing, and takes no output_dtype")
        self._check_groups()
        self._check_layout()

    def _check_groups(self) -> None:
        if self.routing and (spec := ROUTINGS[self.routing]).n_group > 1:
            size, rest = divmod(self.experts, spec.n_group)
            if rest or size < 2 or self.top_k > size * spec.topk_group:
                raise ValueError(f"{self.routing} cannot pick {self.top_k} of {self.experts}")

    def _check_layout(self) -> None:
        check_size("ranks", self.ranks, MAX_RANKS)
        check_size("tp", self.tp, self.ranks)
        if self.ranks % self.tp:
            raise ValueError(f"tp={self.tp} does not divide ranks={self.ranks}")
        if self.ranks == 1 and (self.dp or self.strategy or self.fp8_combine):
            raise ValueError("dp, strategy and fp8_combine need several ranks")
        if self.dp_padding and not self.dp:
            raise ValueError("dp_padding needs dp")

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    @property
    def problem(self) -> MoEProblem:
        return MoEProblem(
            num_experts=self.experts,
            top_k=self.top_k,
            hidden_size=self.hidden,
            intermediate_size=self.width,
            dtype=DTYPES[self.dtype],
            weight_format=FORMATS[self.format],
            activation_format=cast(ActivationFormat, self.activation_format) or None,
            activation=ACTIVATIONS[self.activation],
            bias=self.bias,
            apply_router_weight_on_input=self.weight_on_input,
        )

    @property
    def format_label(self) -> str:
        """The format as evidence names it: "int4", or "fp8_block+fp8" with its activations'."""
        return "+".join(filter(None, (base_name(self.format), self.activation_format)))

    def __str__(self) -> str:
        """The dtype, and each field that is not at its default."""
        return ",".join(
            field.name if value is True else f"{field.name}={value}"
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default or field.name == "dtype"
        )

    @classmethod
    def parse(cls, text: str) -> "Case":
        kinds = {field.name: field.type for field in fields(cls)}
        values: dict[str, Any] = {}
        for item in text.split(","):
            name, equals, value = (part.strip() for part in item.partition("="))
            if name not in kinds:
                raise ValueError(f"a case has no field {name!r}; it has {', '.join(kinds)}")
            if kinds[name] is bool:
                if equals:
                    raise ValueError(f"{name} takes no value: write it to switch it on")
                values[name] = True
            elif kinds[name] is int:
                if not value.isdecimal():
                    raise ValueError(f"{name} takes a whole number, got {value!r}")
                values[name] = int(value)
            else:
                values[name] = value
        return cls(**values)
