"""DeepEP's ElasticBuffer within one NVLink domain, after sgl-deep-ep 0.1.2.post1.

The host's checks follow csrc/elastic/buffer.hpp, which only DeepEP's repository has. R is ranks.
"""

import random
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from uuid import uuid4

import torch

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
from .numerics import as_bytes, round_up
from .rows_between_ranks import gather, poison, return_rows, send_rows

PAGE = 2 << 20


class EPHandle(SimpleNamespace):
    """What a dispatch leaves for its combine."""


class EventHandle:
    """The end of an asynchronous call, whose results hold poison until then."""

    def __init__(self, queue, inputs, results):
        self._queue = queue
        self._inputs = [(t, as_bytes(t).clone()) for t in inputs]
        self._results = [(t, t.clone()) for t in results]
        for tensor in results:
            poison(tensor)
        queue.append(self)

    @torch.inference_mode()
    def current_stream_wait(self):
        # A process has one communication stream, so all earlier calls have ended too.
        while self in self._queue:
            event = self._queue.pop(0)
            intact = all(torch.equal(as_bytes(t), before) for t, before in event._inputs)
            require(intact, "an input changed before its call's event was waited for")
            for tensor, value in event._results:
                tensor.copy_(value)


class EventOverlap:
    def __init__(self, event=None, extra_tensors=None):
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait, self._release = None, False

    def current_stream_wait(self, release_handle=False):
        require(self.event is not None, "there is no event: a synchronous call, or a released one")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait):
        require(self.hook_after_wait is None, "an event takes one hook")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle=False):
        self._release = release_handle
        return self

    def __enter__(self):
        return self

    def __exit__(self, exc_type, exc_val, exc_tb):
        release, self._release = self._release, False
        if self.event is not None:
            self.current_stream_wait(release)


def _dispatch_bytes(ranks, tokens, top_k, *row_bytes):
    return ranks * tokens * sum(round_up(size, 32) for size in (*row_bytes, 12 * top_k + 4))


def _combine_bytes(ranks, tokens, top_k, hidden, multiple_reduction):
    copies = min(ranks, top_k) if multiple_reduction else top_k
    return copies * tokens * (round_up(2 * hidden, 32) + round_up(8 * top_k, 32))


def _padded(tensor, rows):
    result = poison(tensor.new_empty(rows, tensor.shape[1]))
    result[: len(tensor)] = tensor
    return result


class ElasticBuffer:
    _sm: int
    _queue: list  # the calls that the communication stream has not finished

    def __init__(
        self, group, num_bytes=None, num_cpu_bytes=0, num_max_tokens_per_rank=0, hidden=0,
        num_topk=0, use_fp8_dispatch=False, deterministic=False, allow_hybrid_mode=True,
        allow_multiple_reduction=True, prefer_overlap_with_compute=True, sl_idx=3,
        num_allocated_qps=0, num_cpu_timeout_secs=300, num_gpu_timeout_secs=100,
        explicitly_destroy=False,
    ):  # fmt: skip
        not_modelled(num_cpu_bytes=num_cpu_bytes != 0)
        require(self._sm >= 90, "the kernels need SM90 or later")
        require(group is not None, "the buffer needs a process group")
        if num_bytes is None:
            num_bytes = ElasticBuffer.get_buffer_size_hint(
                group, num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch,
                allow_hybrid_mode, allow_multiple_reduction,
            )  # fmt: skip
        require(num_bytes > 0 and num_bytes % PAGE == 0, "num_bytes must be a multiple of 2 MiB")
        self.group, self.num_bytes, self.deterministic = group, num_bytes, deterministic
        self.rank_idx = self.scaleup_rank_idx = group.rank()
        self.num_ranks = self.num_scaleup_ranks = self.num_nvlink_ranks = group.size()
        self.scaleout_rank_idx, self.num_scaleout_ranks, self.num_rdma_ranks = 0, 1, 1
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (65 if allow_hybrid_mode else 17)
        self.explicitly_destroy = explicitly_destroy
        self.runtime, self.nccl_comm_handle, self._race = object(), object(), random.Random(0)
        settings = ("ElasticBuffer", num_bytes, allow_hybrid_mode, allow_multiple_reduction)
        self._name = gather(group, settings, uuid4())[0]

    @staticmethod
    def get_buffer_size_hint(
        group, num_max_tokens_per_rank, hidden, num_topk=0, use_fp8_dispatch=False,
        allow_hybrid_mode=True, allow_multiple_reduction=True,
    ):  # fmt: skip
        require(min(num_max_tokens_per_rank, hidden) > 0, "tokens and hidden must be positive")
        expect_multiple(32 if use_fp8_dispatch else 16, hidden=hidden)
        sizes = (group.size(), num_max_tokens_per_rank, num_topk or 32)
        row = (hidden, hidden // 8) if use_fp8_dispatch else (2 * hidden,)
        back = _combine_bytes(*sizes, hidden, allow_multiple_reduction)
        return round_up(max(_dispatch_bytes(*sizes, *row), back), PAGE)

    def _check_launch(self, num_sms, num_qps):
        require(self.runtime is not None, "the buffer was destroyed")
        fills = torch.utils.deterministic.fill_uninitialized_memory
        require(
            not (torch.are_deterministic_algorithms_enabled() and fills),
            "torch's deterministic mode fills new tensors, which races with the kernels",
        )
        require(0 <= num_sms <= (132 if self._sm == 90 else 148), "the GPU has fewer SMs")
        require(0 <= num_qps <= self.num_allocated_qps, "more queue pairs than were allocated")

    def _finish(self, asynchronous, inputs, results):
        if asynchronous:
            return EventOverlap(EventHandle(self._queue, inputs, results))
        if self._queue:
            self._queue[-1].current_stream_wait()
        return EventOverlap()

    @torch.no_grad()
    def dispatch(
        self, x, topk_idx=None, topk_weights=None, cumulative_local_expert_recv_stats=None,
        num_experts=None, num_max_tokens_per_rank=None, expert_alignment=None, num_sms=0, num_qps=0,
        previous_event=None, previous_event_before_epilogue=None, async_with_compute_stream=False,
        allocate_on_comm_stream=False, handle=None, do_handle_copy=True, do_cpu_sync=None,
        do_expand=False, do_zero_padding=False, use_tma_aligned_col_major_sf=False,
    ):  # fmt: skip
        not_modelled(
            cumulative_local_expert_recv_stats=cumulative_local_expert_recv_stats,
            previous_event=previous_event or previous_event_before_epilogue,
            handle=handle,
            do_expand=do_expand,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
        )
        self._check_launch(num_sms, num_qps)
        require(not do_zero_padding, "do_zero_padding needs do_expand")
        ranks, rank, capacity = self.num_ranks, self.rank_idx, num_max_tokens_per_rank
        capacity = self.num_max_tokens_per_rank if capacity is None else capacity
        alignment = 1 if expert_alignment is None else expert_alignment
        exact = do_cpu_sync is None or do_cpu_sync
        require(min(capacity, alignment) > 0, "capacity and expert_alignment must be positive")

        # Rows and scales travel as bytes: only the size of their dtypes is checked.
        x, scales = x if isinstance(x, tuple) else (x, None)
        tokens, _ = expect("x", x, x.dtype, (None, None))
        expect_aligned(x=x)
        expect_multiple(32, bytes_in_a_row=x.shape[1] * x.element_size())
        require(tokens <= capacity, "more tokens than num_max_tokens_per_rank")
        _, top_k = expect("topk_idx", topk_idx, torch.int64, (tokens, None))
        sent = {"x": x}
        if scales is not None:
            expect("scales", scales, (torch.float32, torch.int32), (tokens, None), contiguous=False)
            sent["scales"] = scales
        row_bytes = [t.shape[1] * t.element_size() for t in sent.values()]
        needed = _dispatch_bytes(ranks, capacity, top_k, *row_bytes)
        require(needed <= self.num_bytes, "the buffer is too small for this dispatch")
        sent["ids"] = topk_idx
        if topk_weights is not None:
            expect("topk_weights", topk_weights, torch.float32, topk_idx.shape)
            sent["weights"] = topk_weights
        require(num_experts is not None, "num_experts has no default")
        expect_multiple(ranks, num_experts=num_experts)
        local = num_experts // ranks
        require(num_experts <= 2048 and local <= 256, "at most 2048 experts, and 256 on a rank")
        require(0 < top_k <= min(32, num_experts), "top_k is at most 32 and num_experts")
        require(bool((topk_idx < num_experts).all()), "an expert id is past the last expert")
        rising = topk_idx.sort().values
        repeated = (rising.diff() == 0) & (rising[:, 1:] >= 0)
        require(not repeated.any(), "the kernel traps if a token has an expert twice")

        # Warps race for the slots. A deterministic buffer sorts the rows afterwards.
        order = range(tokens) if self.deterministic else self._race.sample(range(tokens), tokens)
        owners_TK = (topk_idx // local).clamp(min=-1)
        settings = ("dispatch", self._name, capacity, num_experts)
        sources, got = send_rows(self.group, settings, sent, owners_TK, order)
        counts = torch.tensor([len(source) for source in sources])
        mine = got["ids"] // local == rank
        got["ids"] = torch.where(mine, got["ids"] % local, -1)  # but the weights stay whole
        loads = got["ids"][mine].bincount(minlength=local)
        aligned = round_up(loads, alignment)

        rows = len(mine) if exact else ranks * capacity
        got = {name: _padded(tensor, rows) for name, tensor in got.items()}
        metadata = poison(torch.empty(rows, 2 + top_k, dtype=torch.int32))
        senders = torch.arange(ranks).repeat_interleave(counts)
        metadata[: len(mine), 0] = senders * capacity + torch.cat(sources)
        metadata[: len(mine), 1] = senders * top_k + (mine * torch.arange(top_k)).amax(1)
        written = {
            "psum_num_recv_tokens_per_scaleup_rank": counts.cumsum(0).int(),
            "psum_num_recv_tokens_per_expert": aligned.cumsum(0).int(),
            "num_unaligned_recv_tokens_per_expert": loads.int(),
            "recv_src_metadata": metadata,
            "dst_buffer_slot_idx": _slots(owners_TK, order, rank * capacity),
        } | ({"topk_idx": topk_idx.clone()} if do_handle_copy else {})
        most = round_up(rows * min(top_k, local) + (alignment - 1) * local, alignment)
        handle = EPHandle(
            **{"topk_idx": topk_idx} | written,
            do_expand=False,
            num_experts=num_experts,
            expert_alignment=alignment,
            num_max_tokens_per_rank=capacity,
            num_sms=num_sms or 64,  # the real default depends on the links' bandwidth
            num_recv_tokens=rows,
            num_expanded_tokens=int(aligned.sum()) if exact else most,
            num_recv_tokens_per_expert_list=aligned.tolist() if exact else [],
            token_metadata_at_forward=None,
            channel_linked_list=None,
            cached_recv_src_metadata_before_sort=None,
            _name=gather(self.group, settings, uuid4())[0],
            _routes=(sources, owners_TK),
            _shared_ids=None if do_handle_copy else topk_idx.clone(),
        )
        results = [*got.values(), *written.values()]
        event = self._finish(async_with_compute_stream, sent.values(), results)
        if self.deterministic and async_with_compute_stream:
            event.register_hook_after_wait(lambda: None)  # the sort takes the only hook
        received = got["x"] if scales is None else (got["x"], got["scales"])
        return received, got["ids"], got.get("weights"), handle, event

    @torch.no_grad()
    def combine(
        self, x, handle, topk_weights=None, bias=None, num_sms=0, num_qps=0, previous_event=None,
        previous_event_before_epilogue=None, async_with_compute_stream=False,
        allocate_on_comm_stream=False,
    ):  # fmt: skip
        previous_event = previous_event or previous_event_before_epilogue
        not_modelled(topk_weights=topk_weights, bias=bias, previous_event=previous_event)
        self._check_launch(num_sms, num_qps)
        _, hidden = expect("x", x, torch.bfloat16, (len(handle.recv_src_metadata), None))
        expect_aligned(x=x)
        expect_multiple(256, hidden=hidden)
        sources, owners_TK = handle._routes
        sizes = (self.num_ranks, handle.num_max_tokens_per_rank, owners_TK.shape[1], hidden)
        needed = _combine_bytes(*sizes, self.allow_multiple_reduction)
        require(needed <= self.num_bytes, "the buffer is too small for this combine")
        require(
            handle._shared_ids is None or torch.equal(handle._shared_ids, handle.topk_idx),
            "topk_idx changed after a dispatch that did not copy it",
        )
        counts = [len(source) for source in sources]
        rows = x[: sum(counts)].split(counts)
        settings = ("combine", self._name, handle._name)
        parts_RTH = return_rows(self.group, settings, sources, rows, owners_TK, by="amax")
        total = sum(parts_RTH).bfloat16()
        return total, None, self._finish(async_with_compute_stream, [x], [total])

    def destroy(self):
        require(self.explicitly_destroy, "destroy needs explicitly_destroy=True")
        if self.runtime is not None:
            gather(self.group, ("destroy", self._name))
            self._finish(False, [], [])
            self.runtime = self.nccl_comm_handle = None


def _slots(owners_TK, order, first):
    """Where each token lies in its receiver's buffer, noted at its last choice on that rank."""
    slots_TK, taken = torch.full(owners_TK.shape, -1, dtype=torch.int32), {}
    for token in order:
        for owner, choice in {o: k for k, o in enumerate(owners_TK[token].tolist())}.items():
            if owner >= 0:
                slots_TK[token, choice] = taken[owner] = taken.get(owner, first - 1) + 1
    return slots_TK


@contextmanager
def installed(sm):
    calls = []

    class Buffer(ElasticBuffer):
        _sm, _queue = sm, []

        def __init__(self, *args, **kwargs):
            calls.append(Call("deep_ep.ElasticBuffer", args, kwargs))
            super().__init__(*args, **kwargs)

    for name in ("dispatch", "combine", "destroy"):
        method = getattr(Buffer, name)
        setattr(Buffer, name, recorded(calls, f"deep_ep.ElasticBuffer.{name}", method))
    with standing_in(calls, {"deep_ep": {"topk_idx_t": torch.int64, "__version__": "2.1.0"}}):
        # Set here because `standing_in` would turn the classes into functions.
        classes = {cls.__name__: cls for cls in (EPHandle, EventHandle, EventOverlap)}
        vars(sys.modules["deep_ep"]).update(classes, ElasticBuffer=Buffer)
        yield calls
