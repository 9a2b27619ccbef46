"""How many LoRA adapters a layer may hold."""

from dataclasses import dataclass
from typing import Annotated

from .limits import MAX_ADAPTERS, MAX_WIDTH
from .schema import between, check_fields


@dataclass(frozen=True, kw_only=True)
class MoeLoraConfig:
    """These are limits: an adapter takes memory only once it is loaded, and for its own rank."""

    max_adapters: Annotated[int, between(1, MAX_ADAPTERS)] = 1
    max_rank: Annotated[int, between(1, MAX_WIDTH)] = 16

    def __post_init__(self) -> None:
        check_fields(self)
