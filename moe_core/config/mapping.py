"""How ranks share a layer."""

from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Annotated

from torch.distributed import ProcessGroup

from .limits import MAX_RANKS, check_size
from .schema import between, check_fields

_DERIVE = -1
_Ranks = Annotated[int, between(1, MAX_RANKS)]


@dataclass(frozen=True)
class Mapping:
    """`world_size` = `pp_size` stages of `tp_size` ranks, and `tp_size` = moe_tp x moe_ep.

    `group` holds all `world_size` ranks, or just this stage's; the default is torch's world.

    >>> mapping = Mapping(8, 6, tp_size=4, pp_size=2, moe_ep_size=2)
    >>> mapping.pp_rank, mapping.tp_rank, mapping.moe_tp_rank, mapping.moe_ep_rank
    (1, 2, 1, 0)
    """

    world_size: _Ranks = 1
    rank: int = 0
    _: KW_ONLY
    tp_size: _Ranks = 1
    pp_size: _Ranks = 1
    moe_tp_size: int = _DERIVE
    moe_ep_size: int = _DERIVE
    enable_attention_dp: bool = False
    gpus_per_node: _Ranks = 8
    group: ProcessGroup | None = field(default=None, compare=False, repr=False)
    # TensorRT-LLM has these. They are accepted so that other values get a clear error.
    moe_cluster_size: InitVar[int] = 1
    cp_size: InitVar[int] = 1
    dwdp_size: InitVar[int] = 0

    def __post_init__(self, moe_cluster_size: int, cp_size: int, dwdp_size: int) -> None:
        if moe_cluster_size not in (_DERIVE, 1):
            raise ValueError(f"moe_cluster_size={moe_cluster_size}: only 1 is supported")
        if cp_size != 1:
            raise ValueError(f"cp_size={cp_size}: count context-parallel ranks in tp_size instead")
        if dwdp_size != 0:
            raise ValueError(f"dwdp_size={dwdp_size}: DWDP is not supported")
        check_fields(self, skip=["moe_tp_size", "moe_ep_size", "group"])
        check_size("rank", self.rank, self.world_size - 1, least=0)
        if self.tp_size * self.pp_size != self.world_size:
            raise ValueError(
                f"tp_size ({self.tp_size}) x pp_size ({self.pp_size}) must equal "
                f"world_size ({self.world_size})"
            )
        self._derive_moe_sizes()

    def _derive_moe_sizes(self) -> None:
        tp, ep = self.moe_tp_size, self.moe_ep_size
        for name, size in (("moe_tp_size", tp), ("moe_ep_size", ep)):
            if size != _DERIVE:
                check_size(name, size, MAX_RANKS)
        if ep == _DERIVE:
            ep = 1 if tp == _DERIVE else max(self.tp_size // tp, 1)
        if tp == _DERIVE:
            tp = max(self.tp_size // ep, 1)
        if tp * ep != self.tp_size:
            raise ValueError(
                f"moe_tp_size ({tp}) x moe_ep_size ({ep}) must equal tp_size ({self.tp_size})"
            )
        object.__setattr__(self, "moe_tp_size", tp)
        object.__setattr__(self, "moe_ep_size", ep)

    def __deepcopy__(self, memo: object) -> "Mapping":
        return self  # it is immutable, and a process group cannot be copied

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        """This rank's place within its pipeline stage."""
        return self.rank % self.tp_size

    @property
    def moe_ep_rank(self) -> int:
        return self.tp_rank % self.moe_ep_size

    @property
    def moe_tp_rank(self) -> int:
        return self.tp_rank // self.moe_ep_size

    @property
    def dp_size(self) -> int:
        return self.tp_size if self.enable_attention_dp else 1

    @property
    def node_rank(self) -> int:
        return self.rank // self.gpus_per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.gpus_per_node
