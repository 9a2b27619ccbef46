"""The doubles of the communication libraries, against a plain loop and the real signatures."""

import ast
import inspect
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from tests.providers.doubles import ProviderError, deep_ep, flashinfer_alltoall
from tests.providers.installed import installed_file

HIDDEN, EXPERTS, TOP_K, CAPACITY = 256, 8, 3, 8
COUNTS = [(7, 5), (0, 4), (0, 0)]


def batch(tokens):
    """Small integers and halves, so that bf16 holds every sum. Token 0 has no expert."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    x = torch.randint(-2, 3, (tokens, HIDDEN), generator=generator).bfloat16()
    ids = torch.rand(tokens, EXPERTS, generator=generator).argsort()[:, :TOP_K].contiguous()
    ids[:1], ids[1:2, 1] = -1, -1
    return x, ids, torch.randint(1, 4, ids.shape, generator=generator) / 2


def loop(x, ids, weights, experts=range(EXPERTS)):
    """Expert e multiplies by e + 1. A row with none of `experts` is zero."""
    y = torch.zeros(x.shape)
    for token, choices in enumerate(ids.tolist()):
        for choice, expert in enumerate(choices):
            if expert in experts:
                y[token] += x[token] * weights[token, choice] * (expert + 1)
    return y.bfloat16()


def my_experts():
    count = EXPERTS // dist.get_world_size()
    return range(dist.get_rank() * count, (dist.get_rank() + 1) * count)


def refuses(message, function, *args, **kwargs):
    with pytest.raises(ProviderError, match=message):
        function(*args, **kwargs)


def elastic_buffer(**options):
    sizes = {"num_max_tokens_per_rank": CAPACITY, "hidden": HIDDEN, "num_topk": TOP_K}
    return import_module("deep_ep").ElasticBuffer(dist.group.WORLD, **sizes | options)


def elastic_round(counts, exact, asynchronous):
    x, ids, weights = batch(counts[dist.get_rank()])
    mode, first = {"async_with_compute_stream": asynchronous}, my_experts().start
    with deep_ep.installed(sm=90) as calls:
        buffer = elastic_buffer()
        rows, local, shares, handle, event = buffer.dispatch(
            x, ids, weights, num_experts=EXPERTS, do_cpu_sync=exact, **mode
        )
        with event:
            assert not asynchronous or rows.isnan().all()
        count = int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])
        assert len(rows) == handle.num_recv_tokens == (count if exact else 2 * CAPACITY)
        assert rows[count:].isnan().all() and (local[count:] != -1).all()
        loads = [int((local[:count] == expert).sum()) for expert in range(EXPERTS // 2)]
        assert handle.num_recv_tokens_per_expert_list == (loads if exact else [])
        y = loop(rows, torch.where(local < 0, -1, local + first), shares, my_experts())
        total, _, event = buffer.combine(y, handle, **mode)
        with event:
            assert not asynchronous or total.isnan().all()
    assert torch.equal(total, loop(x, ids, weights))
    assert [call.name.split(".")[-1] for call in calls] == ["ElasticBuffer", "dispatch", "combine"]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("counts", COUNTS)
def test_elastic_buffer_matches_a_loop(ranks, counts, exact, asynchronous):
    ranks(2).run(elastic_round, counts, exact, asynchronous)


def elastic_misuse():
    x, ids, weights = batch(4)
    with deep_ep.installed(sm=100):
        buffer = elastic_buffer(explicitly_destroy=True)

        def dispatch(x=x, ids=ids, **options):
            return buffer.dispatch(x, ids, weights, num_experts=EXPERTS, **options)

        refuses("dtype", dispatch, ids=ids.int())
        refuses("twice", dispatch, ids=torch.zeros_like(ids))
        refuses("past the last", dispatch, ids=ids + EXPERTS)
        refuses("more tokens", dispatch, num_max_tokens_per_rank=3)
        refuses("too small", dispatch, num_max_tokens_per_rank=4096)
        refuses("differ", dispatch, num_max_tokens_per_rank=4 + dist.get_rank())
        rows, _, _, handle, event = dispatch(x[:, :128].contiguous())
        refuses("no event", event.current_stream_wait)
        refuses("multiple of 256", buffer.combine, rows, handle)
        rows, _, _, handle, _ = [dispatch(), dispatch()][dist.get_rank()]
        refuses("dtype", buffer.combine, rows.half(), handle)
        refuses("differ", buffer.combine, rows, handle)
        *_, event = dispatch(async_with_compute_stream=True)
        x += 1
        refuses("input changed", event.current_stream_wait)
        buffer.destroy()
        buffer.destroy()
        refuses("destroyed", dispatch)
        refuses("explicitly_destroy", elastic_buffer().destroy)


def test_elastic_buffer_refuses_misuse(ranks):
    ranks(2).run(elastic_misuse)


def elastic_order():
    x, ids = torch.arange(8.0).repeat(HIDDEN, 1).T.contiguous(), torch.tensor([[0, 4]] * 8)
    orders = []
    with deep_ep.installed(sm=90), torch.inference_mode():
        for deterministic in (True, False):
            (rows, scales), *_ = elastic_buffer(deterministic=deterministic).dispatch(
                (x.to(torch.float8_e4m3fn), x[:, :2]), ids, num_experts=EXPERTS
            )
            assert torch.equal(rows.float()[:, :2], scales)
            orders.append(scales[:, 0].tolist())
    assert orders[0] == [*range(8)] * 2 != orders[1]


def test_only_a_deterministic_elastic_buffer_keeps_the_order(ranks):
    ranks(2).run(elastic_order)


def one_sided(group=None, top_k=TOP_K, experts=EXPERTS):
    moe_ep, group = import_module("flashinfer.moe_ep"), group or dist.group.WORLD
    return moe_ep.NVLinkOneSidedAlltoAll(
        moe_ep.BootstrapConfig(group.size(), group.rank(), process_group=group),
        moe_ep.MoEEpCommParams(experts, top_k, CAPACITY, HIDDEN),
        moe_ep.NVLinkOneSidedConfig(),
    )


def one_sided_round(counts, sm):
    x, ids, weights = batch(counts[dist.get_rank()])
    with flashinfer_alltoall.installed(sm=sm):
        with torch.inference_mode():
            link = one_sided()
        for slots in (None, max(*counts, 1)):
            got = link.dispatch(x, ids, weights, runtime_max_tokens_per_rank=slots)
            rows, empty = got.hidden_states, (got.topk_ids == -1).all(1)
            assert len(rows) == 2 * (slots or CAPACITY)
            assert torch.equal(rows.isnan().any(1), empty)
            own, filled = (t.chunk(2)[dist.get_rank()] for t in (rows, ~empty))
            if sm == 100:  # a token keeps its row
                assert torch.equal(own[filled], x[filled[: len(x)]])
            else:
                assert filled[: filled.sum()].all()
            y = link.get_combine_input_buffer(torch.bfloat16)
            y[~empty] = loop(rows, got.topk_ids, got.topk_weights, my_experts())[~empty]
            assert torch.equal(link.combine(y), loop(x, ids, weights))
            assert rows.isnan().all()


@pytest.mark.parametrize("sm", [90, 100])
@pytest.mark.parametrize("counts", COUNTS)
def test_one_sided_matches_a_loop(ranks, counts, sm):
    ranks(2).run(one_sided_round, counts, sm)


def one_sided_misuse():
    x, ids, weights = batch(4)
    with flashinfer_alltoall.installed(sm=90):
        link, twin = one_sided(), one_sided(experts=2 * EXPERTS)
        refuses("top_k", one_sided, top_k=5)
        refuses("no dispatch", link.combine, x)
        refuses("out of range", link.dispatch, x, ids, runtime_max_tokens_per_rank=0)
        refuses("more tokens", link.dispatch, x, ids, runtime_max_tokens_per_rank=3)
        refuses("differ", link.dispatch, x, ids, runtime_max_tokens_per_rank=4 + dist.get_rank())
        refuses("differ", link.dispatch, x, ids, weights if dist.get_rank() else None)
        refuses("16-byte", link.dispatch, x[1:], ids[1:], weights[1:])
        refuses("does not fit", link.dispatch, x.float(), ids)
        rows = link.dispatch(x, ids).hidden_states
        refuses("awaits its combine", twin.dispatch, x, ids)
        refuses("dtype", link.combine, rows.float())
        link.combine(rows)
        link.destroy()
        refuses("destroyed", link.dispatch, x, ids)
        assert twin.dispatch(x, ids).hidden_states.data_ptr() == rows.data_ptr()


def test_one_sided_refuses_misuse(ranks):
    ranks(2).run(one_sided_misuse)


def four_ranks():
    """In bf16, 256 + 1 is 256: only a sum that is rounded once reaches 260."""
    rank, x = dist.get_rank(), torch.ones(1, HIDDEN).bfloat16()
    ids, value = torch.tensor([[0, 2, 4, 6]]), [256, 1, 1, 2][rank]
    with deep_ep.installed(sm=90), flashinfer_alltoall.installed(sm=90):
        buffer, link = elastic_buffer(), one_sided(top_k=4)
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=EXPERTS)
        assert (buffer.combine(rows * value, handle)[0] == 260).all()
        assert (link.combine(link.dispatch(x, ids).hidden_states * value) == 260).all()
        pairs = [dist.new_group(members) for members in ([0, 1], [2, 3], [0, 3], [2, 1])]
        one_sided(pairs[rank // 2])
        if rank in (0, 3):
            refuses("another group", one_sided, pairs[2])
    dist.barrier()
    for group in pairs:
        dist.destroy_process_group(group)


def test_sums_round_once_and_a_workspace_serves_one_group(ranks):
    ranks(4).run(four_ranks)


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def public_methods(cls):
    return [name for name in vars(cls) if name[0] != "_" and inspect.isroutine(getattr(cls, name))]


def deepep_methods(path, name):
    source = ast.parse(installed_file("sgl-deep-ep", f"deep_ep/{path}").read_text())
    (cls,) = (node for node in source.body if getattr(node, "name", None) == name)
    return {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}


@pytest.mark.providers
@pytest.mark.parametrize(
    ("path", "double"),
    [("buffers/elastic.py", deep_ep.ElasticBuffer), ("utils/event.py", deep_ep.EventOverlap)],
)
def test_deepep_signatures(path, double):
    methods = deepep_methods(path, double.__name__)
    for name in ["__init__", *public_methods(double)]:
        arguments = methods[name].args
        for argument in (node for node in ast.walk(arguments) if isinstance(node, ast.arg)):
            argument.annotation = None
        theirs = eval(f"lambda {ast.unparse(arguments)}: None")
        assert parameters(getattr(double, name)) == parameters(theirs), name


def deepep_attributes():
    with deep_ep.installed(sm=90):
        buffer = elastic_buffer()
        *_, handle, event = buffer.dispatch(*batch(2), num_experts=EXPERTS)
    return [{name for name in vars(x) if name[0] != "_"} for x in (buffer, handle, event)]


@pytest.mark.providers
@pytest.mark.usefixtures("one_rank_group")
def test_deepep_attributes():
    paths = ["buffers/elastic.py", "buffers/elastic.py", "utils/event.py"]
    names = ["ElasticBuffer", "EPHandle", "EventOverlap"]
    for path, name, ours in zip(paths, names, deepep_attributes(), strict=True):
        nodes = ast.walk(deepep_methods(path, name)["__init__"])
        stored = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
        assert ours == {node.attr for node in stored if node.attr[0] != "_"}


@pytest.mark.providers
@pytest.mark.parametrize(
    "name",
    [
        "BootstrapConfig",
        "MoEEpCommParams",
        "MoEEpDispatchResult",
        "NVLinkOneSidedAlltoAll",
        "NVLinkOneSidedConfig",
    ],
)
def test_flashinfer_signatures(name):
    ours = getattr(flashinfer_alltoall, name)
    theirs = getattr(import_module("flashinfer.moe_ep"), name)
    for method in ["__init__", *public_methods(ours)]:
        assert parameters(getattr(ours, method)) == parameters(getattr(theirs, method)), method
