"""FlashInfer's NVLinkOneSidedAlltoAll, after flashinfer-python 0.7.8. R is ranks."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

import torch
import torch.distributed as dist

from .boundary import (
    Call,
    expect,
    expect_aligned,
    expect_multiple,
    not_modelled,
    recorded,
    require,
    standing_in,
)
from .numerics import HALVES, as_bytes, round_up, to_fp8
from .rows_between_ranks import gather, poison, return_rows, send_rows
from .streams import with_one_workspace

TOP_KS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)


@dataclass(frozen=True)
class BootstrapConfig:
    world_size: int
    rank: int
    stream: int = 0
    auto_bootstrap: bool = True
    device: int | None = field(default=None, kw_only=True)
    nccl_comm: int | None = None
    process_group: object = field(default=None, compare=False)
    tcp_store: object = None

    def __post_init__(self):
        require(0 <= self.rank < self.world_size, "rank must be below world_size")
        require(self.device is None or self.device >= 0, "device must not be negative")


@dataclass(frozen=True)
class MoEEpCommParams:
    num_experts: int
    top_k: int
    max_tokens_per_rank: int
    hidden_size: int
    dtype: torch.dtype | None = None
    dispatch_format: object = None
    invalid_expert_id: int = -1

    def __post_init__(self):
        not_modelled(dispatch_format=self.dispatch_format)
        sizes = (self.num_experts, self.top_k, self.max_tokens_per_rank, self.hidden_size)
        require(all(isinstance(n, int) and n > 0 for n in sizes), "sizes must be positive ints")
        require(self.top_k <= self.num_experts, "top_k is at most num_experts")
        require(not 0 <= self.invalid_expert_id < self.num_experts, "invalid_expert_id is valid")

    @property
    def token_dtype(self):
        return self.dtype or torch.bfloat16

    @property
    def dispatch_bytes_per_token(self):
        return self.hidden_size * self.token_dtype.itemsize


@dataclass
class NVLinkOneSidedConfig:
    backend_name: str = "nvlink_one_sided"
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    enable_rank_mask: bool = False
    use_low_precision_combine: bool = False
    comm_backend: object = None
    cft: bool | None = None
    cft_max_tokens_for_dispatch: int | None = None
    cft_max_tokens_for_combine: int | None = None
    lamport: bool | None = None
    lamport_max_tokens: int | None = None
    timeout_sec: int = 300
    enable_pdl: bool | None = None
    sync_protocol: str = field(default="auto", kw_only=True)

    def __post_init__(self):
        require(self.sync_protocol in ("auto", "fence", "sentinel"), "unknown sync_protocol")
        deprecated = [name for name in vars(self) if name.startswith(("cft", "lamport"))]
        not_modelled(
            **{name: getattr(self, name) is not None for name in deprecated},
            eplb_stats_num_experts=self.eplb_stats_num_experts != 0,
            enable_rank_mask=self.enable_rank_mask,
            comm_backend=self.comm_backend,
        )


@dataclass(frozen=True)
class MoEEpDispatchResult:
    hidden_states: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor | None
    tokens_per_rank: int
    hidden_states_scale: torch.Tensor | None = None
    eplb_gathered_stats: torch.Tensor | None = None


class Workspace:
    def __init__(self, name, members, inbox_bytes, outbox_bytes):
        self.name, self.members, self.users, self.owner = name, members, 0, None
        with torch.inference_mode(False):
            self.inbox = torch.empty(inbox_bytes, dtype=torch.uint8)
            self.outbox = torch.empty(outbox_bytes, dtype=torch.uint8)
        self.launch = with_one_workspace(lambda: None)

    def spoil(self):
        poison(self.inbox)
        poison(self.outbox)

    def holds(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return address in (self.inbox.data_ptr(), self.outbox.data_ptr())


def _view(memory, offset, dtype, rows, columns):
    end = offset + rows * columns * dtype.itemsize
    require(round_up(end, 128) <= len(memory), "the payload does not fit in the workspace")
    return memory[offset:end].view(dtype).view(rows, columns)


class NVLinkOneSidedAlltoAll:
    backend_name = "nvlink_one_sided"
    supports_cuda_graph = combine_reads_only_local_expert_rows = True
    _sm: int
    _WORKSPACES: dict

    def __init__(self, bootstrap, params, config=None):
        config = config or NVLinkOneSidedConfig()
        self.bootstrap, self.params, self.config = bootstrap, params, config
        self.ep_size, self.ep_rank = place = bootstrap.world_size, bootstrap.rank
        group = self._group = bootstrap.process_group or dist.group.WORLD
        require(group is not None, "the all-to-all needs a process group")
        require(place == (group.size(), group.rank()), "the size and rank must be the group's")
        require(self.is_platform_supported(), "the GPU has no NVLink")
        expect_multiple(self.ep_size, num_experts=params.num_experts)
        self.num_local_experts = params.num_experts // self.ep_size
        require(params.top_k in TOP_KS, f"top_k must be one of {TOP_KS}")
        extra, timeout = config.extra_payload_bytes_per_token, config.timeout_sec
        require(extra >= 0, "extra_payload_bytes_per_token must not be negative")
        require(type(timeout) is int and 0 < timeout <= 86400, "timeout_sec is an int, up to a day")

        tokens, hidden, dtype = params.max_tokens_per_rank, params.hidden_size, params.token_dtype
        able = self._sm in (100, 103, 107) and dtype == torch.bfloat16 and hidden % 8 == 0
        limit = {"fence": 0, "auto": min(tokens, 256), "sentinel": tokens}[config.sync_protocol]
        self.sentinel_max_tokens = limit if able and not config.use_low_precision_combine else 0
        rows, row_bytes = self.ep_size * tokens, params.dispatch_bytes_per_token + 8 * params.top_k
        inbox = round_up(rows * (row_bytes + extra) + 1024, 256)
        outbox = round_up(rows * hidden * max(dtype.itemsize, 2), 256)
        # Neither the group nor the number of experts is part of the key.
        sentinel = self.sentinel_max_tokens and (self.sentinel_max_tokens, hidden)
        layout = (tokens, params.top_k, inbox, outbox, sentinel)
        self._key, members = (place, layout), dist.get_process_group_ranks(group)
        cached = self._WORKSPACES.get(self._key)
        settings = ("constructor", layout, config.sync_protocol, cached is None)
        name = gather(group, settings, uuid4())[0]
        state = self._WORKSPACES[self._key] = cached or Workspace(name, members, inbox, outbox)
        require(state.members == members, "the cached workspace leads to another group's ranks")
        state.users += 1
        self._state, self._round, self._steps = state, None, 0

    @classmethod
    def is_platform_supported(cls):
        return cls._sm not in (89, 120, 121)

    @property
    def sentinel_enabled(self):
        return self._state is not None and self.sentinel_max_tokens > 0

    @torch.no_grad()
    def dispatch(
        self, hidden_states, topk_ids, topk_weights=None, *, hidden_states_scale=None,
        runtime_max_tokens_per_rank=None, eplb_local_stats=None, active_rank_mask=None,
    ):  # fmt: skip
        not_modelled(eplb_local_stats=eplb_local_stats)
        state, params, slots = self._state, self.params, runtime_max_tokens_per_rank
        require(state is not None, "the all-to-all was destroyed")
        require(state.owner is None, "a dispatch on this workspace still awaits its combine")
        require(active_rank_mask is None, "active_rank_mask needs enable_rank_mask")
        slots = params.max_tokens_per_rank if slots is None else slots
        require(0 < slots <= params.max_tokens_per_rank, "runtime_max_tokens_per_rank out of range")
        ids = topk_ids.to(torch.int32)
        tokens, _ = expect("topk_ids", ids, torch.int32, (None, params.top_k))
        require(tokens <= slots, "more tokens than the step's tokens per rank")
        x, weights = hidden_states, topk_weights
        given = {"x": x, "scales": hidden_states_scale, "ids": ids, "weights": weights}
        sent = {name: tensor for name, tensor in given.items() if tensor is not None}
        views, offset = {}, 0
        for name, tensor in sent.items():
            _, columns = expect(name, tensor, tensor.dtype, (tokens, None))
            expect_aligned(**{name: tensor})
            require(not state.holds(tensor), f"{name} lies in the workspace, which peers write")
            views[name] = _view(state.inbox, offset, tensor.dtype, self.ep_size * slots, columns)
            offset += round_up(views[name].nbytes, 128)
        sentinel = (
            slots <= self.sentinel_max_tokens
            and (x.dtype, x.shape[1]) == (torch.bfloat16, params.hidden_size)
            and hidden_states_scale is None
            and (weights is None or (weights.shape[1], weights.element_size()) == (params.top_k, 4))
        )

        state.launch()
        owners_TK = ids // self.num_local_experts
        owners_TK[(ids < 0) | (ids >= params.num_experts)] = -1
        self._steps += 1  # blocks race for the slots, so the order differs from step to step
        order = torch.randperm(tokens, generator=torch.Generator().manual_seed(self._steps))
        settings = ("dispatch", state.name, slots, params.num_experts)
        sources, got = send_rows(self._group, settings, sent, owners_TK, order.tolist())
        places = [
            rank * slots + (source if sentinel else torch.arange(len(source)))
            for rank, source in enumerate(sources)
        ]
        if sentinel:  # a word of ones means "not yet here", so the sender changes it
            words = got["x"].view(torch.int32)
            words[words == -1] = 0x7FFF7FFF
        state.spoil()
        views["ids"].fill_(params.invalid_expert_id)
        for name, view in views.items():
            as_bytes(view)[torch.cat(places)] = as_bytes(got[name])
        state.owner, self._round = self, (slots, sentinel, sources, places, owners_TK, views["ids"])
        return MoEEpDispatchResult(
            views["x"], views["ids"], views.get("weights"), slots, views.get("scales")
        )

    def get_combine_input_buffer(self, dtype):
        require(self._round is not None, "no dispatch awaits a combine")
        rows = self.ep_size * self._round[0]
        return _view(self._state.outbox, 0, dtype, rows, self.params.hidden_size)

    @torch.no_grad()
    def combine(self, expert_output, *, output=None, active_rank_mask=None):
        require(self._round is not None, "no dispatch awaits a combine")
        require(active_rank_mask is None, "active_rank_mask needs enable_rank_mask")
        slots, sentinel, sources, places, owners_TK, received_ids = self._round
        state, low, y = self._state, self.config.use_low_precision_combine, expert_output
        rows = (self.ep_size, slots) if y.dim() == 3 else (self.ep_size * slots,)
        dtypes, width = (torch.bfloat16, self.params.hidden_size) if sentinel else (HALVES, None)
        hidden = expect("expert_output", y, dtypes, (*rows, width))[-1]
        require(0 < y.nbytes <= len(state.outbox), "expert_output does not fit in the workspace")
        output = y.new_empty(len(owners_TK), hidden) if output is None else output
        expect("output", output, y.dtype, (len(owners_TK), hidden))
        expect_aligned(expert_output=y, output=output)
        require(not state.holds(output), "output lies in the workspace, which peers use")

        state.launch()
        y = (to_fp8(y).to(y.dtype) if low else y).view(-1, hidden)
        settings, parts = ("combine", state.name, low), [y[place] for place in places]
        terms = list(return_rows(self._group, settings, sources, parts, owners_TK, by="amin"))
        while len(terms) > 1:  # neighbours are added, in a tree
            terms = [sum(terms[i : i + 2]) for i in range(0, len(terms), 2)]
        state.spoil()  # a peer may begin its next dispatch at once
        with torch.inference_mode():
            poison(received_ids)
            output.copy_(terms[0])
        state.owner = self._round = None
        return output

    def destroy(self):
        state, self._state, self._round = self._state, None, None
        if state is None:
            return
        state.users -= 1
        if state.owner is self:
            state.owner = None
        if not state.users:
            self._WORKSPACES.pop(self._key).spoil()


@contextmanager
def installed(sm):
    calls, path = [], "flashinfer.moe_ep.NVLinkOneSidedAlltoAll"

    class AlltoAll(NVLinkOneSidedAlltoAll):
        _sm, _WORKSPACES = sm, {}

        def __init__(self, *args, **kwargs):
            calls.append(Call(path, args, kwargs))
            super().__init__(*args, **kwargs)

    for name in ("dispatch", "get_combine_input_buffer", "combine", "destroy"):
        setattr(AlltoAll, name, recorded(calls, f"{path}.{name}", getattr(AlltoAll, name)))
    configs = {c.__name__: c for c in (BootstrapConfig, MoEEpCommParams, NVLinkOneSidedConfig)}
    with standing_in(calls, {"flashinfer": {}, "flashinfer.moe_ep": configs}):
        # Set here because `standing_in` would turn the classes into functions.
        module = sys.modules["flashinfer.moe_ep"]
        module.NVLinkOneSidedAlltoAll, module.MoEEpDispatchResult = AlltoAll, MoEEpDispatchResult
        yield calls
