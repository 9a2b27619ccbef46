"""DeepEP V2's `ElasticBuffer`: NVLink within a node and RDMA between nodes.

Shapes: T tokens, K experts per token, H hidden size.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoEProvider
from moe_core.row_ops import as_bytes

from . import libraries
from .base import Communication, CommunicationSetup, TokenBatch, Transfer
from .ranks import Ranks
from .wire import row_ops_of

_MAX_IDS = 32  # a lane of a warp for each
_DISPATCH_BYTES, _COMBINE_VALUES = 32, 256  # a row must be a multiple of these


class DeepEp(Communication):
    """The host waits for the counts, except at fixed shapes, where there is room for any skew."""

    name = "DEEPEP"
    device_types = frozenset({"cuda"})
    providers = (
        MoEProvider(
            module="deep_ep",
            distributions=("sgl-deep-ep",),
            versions="==0.1.2.post1",
            install='pip install "moe-core[deepep]"',
        ),
    )
    # Each dispatch copies its rows out of the buffer, and its handle holds all of its routing.
    supports_overlap = True

    def __init__(self, setup: CommunicationSetup) -> None:
        super().__init__(setup)
        self._buffer(0, 0, 0)

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        limits = [
            ("top_k x moe_tp_size", problem.top_k * deployment.tp_size, _MAX_IDS),
            ("the number of ranks", deployment.ep_size * deployment.tp_size, 1024),
            ("slots on a rank", deployment.num_local_slots, 256),
            ("slots x moe_tp_size", deployment.num_slots * deployment.tp_size, 2048),
        ]
        return libraries.judge("DeepEP", problem, deployment, 90, limits)

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        import deep_ep

        setup, k = self.setup, batch.slot_ids.shape[1]
        if not fixed_shape and batch.x.is_cuda and torch.cuda.is_current_stream_capturing():
            # The host would poll, until its timeout, for a kernel that is not running.
            raise RuntimeError("a CUDA graph can capture DEEPEP only with use_dp_padding")
        buffer = self._buffer(max(counts), libraries.row_bytes(batch), k)
        routing = _merge_repeats(batch.slot_ids, batch.weights)
        ids, weights = libraries.to_library_ids(setup, *routing, k * setup.deployment.tp_size)
        rows, unpack = _pack(setup, batch)
        room = buffer.num_max_tokens_per_rank
        if fixed_shape:  # that many rows arrive from each rank, and each value compiles new kernels
            room = min(room, libraries.next_power_of_2(max(counts)))
        rows, local_ids, weights, handle, event = buffer.dispatch(
            rows,
            topk_idx=ids.to(deep_ep.topk_idx_t),
            topk_weights=weights,
            num_experts=setup.deployment.num_slots * setup.deployment.tp_size,
            num_max_tokens_per_rank=room,
            do_cpu_sync=not fixed_shape,
            async_with_compute_stream=not fixed_shape,  # its record_stream does not suit a graph
        )

        def wait() -> TokenBatch:
            if not fixed_shape:
                event.current_stream_wait()
            is_here = local_ids >= 0
            if fixed_shape:  # beyond the rows that arrived, nothing is written
                arrived = handle.psum_num_recv_tokens_per_scaleup_rank[-1]
                is_here &= torch.arange(len(is_here), device=is_here.device)[:, None] < arrived
            first = setup.mapping.tp_rank * setup.deployment.num_local_slots
            ids = torch.where(is_here, local_ids + first, -1)
            ids, own_weights = libraries.from_library_ids(setup, ids, weights, k)
            x, x_sf = unpack(rows)
            return TokenBatch(x=x, x_sf=x_sf, slot_ids=ids, weights=own_weights)

        return Transfer(wait=wait, state=(buffer, handle, fixed_shape))

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        (buffer, handle, fixed_shape), hidden = dispatched.state, rows.shape[1]
        rows = F.pad(rows, (0, extra)) if (extra := -hidden % _COMBINE_VALUES) else rows
        y, _, event = buffer.combine(
            libraries.aligned(rows.contiguous()), handle, async_with_compute_stream=not fixed_shape
        )

        def wait() -> Tensor:
            if not fixed_shape:
                event.current_stream_wait()
            sums: Tensor = y[:, :hidden]
            return sums.to(output_dtype).contiguous()

        return Transfer(wait=wait)

    def close(self) -> None:
        libraries.destroy_workspaces(self)

    def _buffer(self, tokens: int, row_bytes: int, k: int) -> Any:
        """A collective if it is new. The layer's own sizes are the least that it is made for."""
        setup, buffers = self.setup, libraries.workspaces_of(self)
        tokens = libraries.token_capacity(setup, tokens)
        hidden = max(setup.problem.hidden_size, -(-row_bytes // 2))
        hidden += -hidden % _COMBINE_VALUES
        ids_per_token = max(setup.problem.top_k, k) * setup.deployment.tp_size
        if ids_per_token > _MAX_IDS:
            raise ValueError(
                f"DeepEP takes at most {_MAX_IDS} ids for a token, got {ids_per_token}"
            )
        if (sizes := (tokens, hidden, ids_per_token)) not in buffers:
            with Ranks(setup.mapping, setup.device).all_or_none("importing DeepEP"):
                import deep_ep
            # It borrows the group's NCCL communicator, which torch makes at the first collective.
            dist.all_reduce(torch.zeros(1, device=setup.device), group=setup.group)
            buffers[sizes] = deep_ep.ElasticBuffer(
                setup.group,
                num_max_tokens_per_rank=tokens,
                hidden=hidden,
                num_topk=ids_per_token,
                explicitly_destroy=True,  # or garbage collection would run a barrier
            )
        return buffers[sizes]


def _merge_repeats(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """DeepEP traps on an id that a token has twice, so the first takes the sum of the weights."""
    same_tkk = ids[:, :, None] == ids[:, None, :]
    sums = torch.where(same_tkk, weights[:, None, :], 0).sum(dim=2)
    return torch.where(same_tkk.tril(-1).any(dim=2), -1, ids), sums


def _pack(
    setup: CommunicationSetup, batch: TokenBatch
) -> tuple[Any, Callable[[Any], tuple[Tensor, Tensor | None]]]:
    """The rows as DeepEP takes them, and what turns those that arrive into `x` and `x_sf`."""
    x, x_sf = libraries.aligned(batch.x), batch.x_sf
    if x.shape[1] * x.itemsize % _DISPATCH_BYTES == 0:
        if x_sf is None and x.dtype == torch.bfloat16:
            return x, lambda rows: (rows, None)
        if x_sf is not None and (x.dtype, x_sf.dtype) == (torch.float8_e4m3fn, torch.float32):
            return (x, x_sf), tuple
    # It only copies rows, so any others can pass as the bytes of bfloat16 ones.
    ops, parts = row_ops_of(setup), [x] if x_sf is None else [x, x_sf]
    if extra := -libraries.row_bytes(batch) % _DISPATCH_BYTES:
        parts.append(x.new_zeros(len(x), extra, dtype=torch.uint8))

    def unpack(rows: Tensor) -> tuple[Tensor, Tensor | None]:
        arrived = ops.unpack(as_bytes(rows), parts)
        return arrived[0], None if x_sf is None else arrived[1]

    return ops.pack(parts, len(x)).view(torch.bfloat16), unpack
