"""The largest inputs that are accepted. Each is well above any real model or file."""

from typing import Annotated

from .schema import between, check

MAX_EXPERTS = 65_536
MAX_SLOTS = 65_536
MAX_WIDTH = 262_144  # hidden size and expert width
MAX_RANKS = 65_536
MAX_LAYERS = 4_096
MAX_ADAPTERS = 4_096

MAX_YAML_BYTES = 2 << 20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 120_000  # with aliases expanded; 100 layers of 1,024 slots fit
MAX_JSON_BYTES = 256 << 20  # the index of a large quantized checkpoint is tens of megabytes
MAX_LOADS_BYTES = 1 << 30  # one file of recorded expert loads


def check_size(name: str, value: object, limit: int, *, least: int = 1) -> None:
    check(name, value, Annotated[int, between(least, limit)])
