"""FlashInfer's one-sided all-to-all: each rank writes into the others' memory over NVLink."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoEProvider

from . import libraries
from .base import Communication, CommunicationSetup, TokenBatch, Transfer
from .ranks import Ranks

_ID_COUNTS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)  # for a token: those that have kernels


@dataclass(kw_only=True, eq=False)
class _Workspace:
    exchange: Any  # an NVLinkOneSidedAlltoAll
    members: list[int]
    ids_per_token: int
    open_rows: int = 0  # of a dispatch that has not been combined

    def destroy(self) -> None:
        _open.remove(self)
        self.exchange.destroy()


# FlashInfer shares memory among all of a process's exchanges of one size, whatever their group.
_open: list[_Workspace] = []
_last_use: dict[torch.device, torch.Event] = {}


class NvlinkOneSided(Communication):
    """The host never waits. Every rank gets the longest batch's number of rows from each.

    What arrives lies in the workspace, where the next dispatch of any layer overwrites it.
    """

    name = "NVLINK_ONE_SIDED"
    device_types = frozenset({"cuda"})
    providers = (
        MoEProvider(
            module="flashinfer",
            distributions=("flashinfer-python",),
            versions=">=0.7.6.post1,<=0.7.8",
            install='pip install "moe-core[nvlink]"',
        ),
    )
    supports_overlap = False
    supports_low_precision_combine = False  # its FP8 has no scale, so it would clip sums at 448

    def __init__(self, setup: CommunicationSetup) -> None:
        super().__init__(setup)
        self._workspace(0, 0, 0)

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        ids, parts = problem.top_k * deployment.tp_size, deployment.tp_size
        limits = [
            ("top_k x moe_tp_size", ids, _most_ids(deployment.num_slots * parts)),
            ("the number of ranks", deployment.ep_size * parts, 256),
        ]
        return libraries.judge("FlashInfer", problem, deployment, 75, limits)

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        setup, k, tokens = self.setup, batch.slot_ids.shape[1], max(*counts, 1)
        space = self._workspace(tokens, libraries.row_bytes(batch), k)
        routing = libraries.to_library_ids(
            setup, batch.slot_ids, batch.weights, space.ids_per_token
        )
        if (stream := self._stream()) is not None and setup.device in _last_use:
            stream.wait_event(_last_use[setup.device])
        if space.open_rows:  # an error ended the last call, and FlashInfer insists on its combine
            shape = space.open_rows, setup.problem.hidden_size
            space.exchange.combine(batch.x.new_zeros(shape, dtype=torch.bfloat16))
        # Quantized rows keep their dtype: in bfloat16 ones it may rewrite the bits of a NaN.
        result = space.exchange.dispatch(
            *map(libraries.aligned, (batch.x, *routing)),
            hidden_states_scale=None if batch.x_sf is None else libraries.aligned(batch.x_sf),
            runtime_max_tokens_per_rank=tokens,
        )
        space.open_rows = len(result.hidden_states)
        ids, weights = libraries.from_library_ids(setup, result.topk_ids, result.topk_weights, k)
        arrived = TokenBatch(
            x=result.hidden_states, x_sf=result.hidden_states_scale, slot_ids=ids, weights=weights
        )
        return Transfer(wait=lambda: arrived, state=space)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        dispatched.state.open_rows = 0
        y = dispatched.state.exchange.combine(libraries.aligned(rows.contiguous()))
        if (stream := self._stream()) is not None:
            _last_use[self.setup.device] = stream.record_event()
        return Transfer(wait=lambda: y.to(output_dtype))

    def close(self) -> None:
        libraries.destroy_workspaces(self)

    def _stream(self) -> Any:
        """Streams take turns at the workspace. None in a capture, which an event cannot cross."""
        device = self.setup.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        return torch.get_device_module(device).current_stream(device)

    def _workspace(self, tokens: int, row_bytes: int, k: int) -> _Workspace:
        """A collective if it is new. The layer's own sizes are the least that it is made for."""
        problem, parts = self.setup.problem, self.setup.deployment.tp_size
        experts, ids = self.setup.deployment.num_slots * parts, max(problem.top_k, k) * parts
        if ids > (most := _most_ids(experts)):
            raise ValueError(f"FlashInfer takes at most {most} ids for a token here, got {ids}")
        sizes = (
            experts,
            next(count for count in _ID_COUNTS if count >= ids),
            libraries.token_capacity(self.setup, tokens),
            problem.hidden_size,
            max(row_bytes - 2 * problem.hidden_size, 0),
        )
        spaces: dict[tuple[int, ...], _Workspace] = libraries.workspaces_of(self)
        if sizes not in spaces:
            spaces[sizes] = self._allocate(*sizes)
            _open.append(spaces[sizes])
        return spaces[sizes]

    def _allocate(
        self, experts: int, ids_per_token: int, tokens: int, hidden: int, extra_bytes: int
    ) -> _Workspace:
        group, ranks = self.setup.group, Ranks(self.setup.mapping, self.setup.device)
        members = dist.get_process_group_ranks(group)
        with ranks.all_or_none("preparing FlashInfer's exchange"):
            from flashinfer import moe_ep

            if other := next((space.members for space in _open if space.members != members), None):
                raise RuntimeError(
                    f"FlashInfer would confuse the memory of ranks {members} with that of ranks "
                    f"{other}: close the strategy of those first"
                )
        exchange = moe_ep.NVLinkOneSidedAlltoAll(
            moe_ep.BootstrapConfig(world_size=ranks.size, rank=ranks.index, process_group=group),
            moe_ep.MoEEpCommParams(
                num_experts=experts,
                top_k=ids_per_token,
                max_tokens_per_rank=tokens,
                hidden_size=hidden,
                dtype=torch.bfloat16,
            ),
            moe_ep.NVLinkOneSidedConfig(extra_payload_bytes_per_token=extra_bytes),
        )
        return _Workspace(exchange=exchange, members=members, ids_per_token=ids_per_token)


def _most_ids(experts: int) -> int:
    """FlashInfer also refuses more ids for a token than there are experts."""
    return max(count for count in _ID_COUNTS if count <= experts)
