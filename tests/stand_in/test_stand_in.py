"""Each of the stand-in's guards raises for the mistake, and not for the right way."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.stand_in import gpu
from tests.stand_in.gpu import CudaError, recording

pytestmark = pytest.mark.stand_in


def numbers(device="cuda"):
    return torch.arange(4.0, device=device)


def in_thread(run):
    with ThreadPoolExecutor(1, thread_name_prefix="other") as pool:
        return pool.submit(run).result()


def test_tensors_are_plain_and_hold_values():
    x = numbers("cuda:1")
    x.view(2, 2)[1].mul_(10)
    assert type(x) is torch.Tensor and x.device == torch.device("cuda:1")
    assert (x + torch.tensor(1)).tolist() == [1, 2, 21, 31]
    assert torch.empty(2, device="cuda").isnan().all()


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_raise(other):
    for combine in (torch.add, torch.dot, lambda a, b: torch.cat([b, a]), torch.Tensor.add_):
        with pytest.raises(RuntimeError, match="same device"):
            combine(numbers(), numbers(other))


def test_a_generator_has_a_device():
    torch.randn(2, device="cuda", generator=torch.Generator("cuda"))
    with pytest.raises(CudaError, match="generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())


def test_each_thread_has_its_own_current_device():
    def devices():
        made = numbers(), numbers("cpu").to("cuda"), torch.tensor([1], device="cuda")
        return {tensor.device.index for tensor in made}

    with torch.cuda.device(1):
        assert (devices(), in_thread(devices)) == ({1}, {0})
    assert devices() == {0}


def test_operations_are_counted_and_views_are_not():
    x = numbers()
    with recording() as log:
        torch.empty_like(x).copy_(x[None].T.squeeze().exp())
        numbers("cpu").sum().item()
    assert (log.operations, log.waits) == (["exp", "copy_"], [])


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": torch.Tensor.tolist,
    "nonzero": torch.nonzero,
    "mask": lambda x: x[x > 0],
    "host index": lambda x: x[[0, 1]],
    "from the host": lambda x: x.new_tensor([1.0]),
    "bincount": lambda x: x.long().bincount(),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_counted_and_spoils_a_capture(wait):
    x, graph = numbers(), torch.cuda.CUDAGraph()
    with recording() as log:
        wait(x)
    assert len(log.waits) == 1
    with pytest.raises(CudaError, match="during a graph capture"), torch.cuda.graph(graph):
        wait(x)
    with pytest.raises(CudaError, match="capture failed"):
        graph.replay()


@pytest.mark.parametrize("call", [torch.Tensor.tolist, torch.empty_like])
def test_another_thread_spoils_a_capture_in_the_default_mode(call):
    x = numbers()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        in_thread(lambda: call(x))
    with pytest.raises(CudaError, match="another thread"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        in_thread(lambda: call(x))


def test_the_sync_debug_mode_raises():
    x = numbers()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(CudaError, match="synchronizing"):
            (x + 1).tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_computes_only_when_replayed_and_into_the_same_tensors():
    x, total, factor, graph = numbers(), numbers(), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * factor
        total += y
    assert y.isnan().all() and total.tolist() == [0, 1, 2, 3]
    factor = 3  # Python does not run again
    x.fill_(5)
    graph.replay()
    graph.replay()
    assert y.tolist() == [10] * 4 and total.tolist() == [20, 21, 22, 23]
    x = numbers()
    with pytest.raises(CudaError, match="freed"):
        graph.replay()


def test_a_side_stream_must_join_the_capture_again():
    x, side = numbers(), torch.cuda.Stream()
    with pytest.raises(CudaError, match="joined"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.exp()


def test_streams_must_wait_for_each_other():
    x, main, side = numbers(), torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        with pytest.raises(CudaError, match="races"):
            x.exp()
        side.wait_stream(main)
        x.exp()
    x.exp()  # two readers do not race
    with pytest.raises(CudaError, match="races"):
        x.zero_()
    side.record_event().synchronize()
    x.zero_()


@pytest.mark.parametrize("recorded", [False, True])
def test_memory_freed_under_another_stream_needs_record_stream(recorded):
    x, side = numbers(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.exp()
    if recorded:
        x.record_stream(side)
    del x
    if not recorded:
        with pytest.raises(CudaError, match="record_stream"):
            numbers()
    numbers()


def test_a_copy_to_pinned_memory_arrives_when_the_host_has_waited():
    x, pinned, pageable = numbers(), torch.zeros(4, pin_memory=True), torch.zeros(4)
    with recording() as log:
        pinned.copy_(x, non_blocking=True)
        event = torch.cuda.current_stream().record_event()
    assert pinned.isnan().all() and not log.waits
    event.synchronize()
    assert pinned.tolist() == [0, 1, 2, 3]
    with recording() as log:
        x.copy_(pinned, non_blocking=True)
        pageable.copy_(x, non_blocking=True)
    assert log.waits == ["copy to the host"]


def test_triton_runs_on_the_current_device():
    from tests.stand_in.sample_kernel import double

    x, graph = numbers("cuda:1"), torch.cuda.CUDAGraph()
    with pytest.raises(CudaError, match="runs on cuda:0"):
        double[(4,)](x)
    with torch.cuda.device(1), recording() as log:
        with pytest.raises(CudaError, match="cpu"):
            double[(4,)](numbers("cpu"))
        double[(4,)](x)
        with gpu.kernels_skipped():
            double[(4,)](x)
        with torch.cuda.graph(graph):
            double[(4,)](x)
    assert log.operations == ["triton.double"] * 3 and x.tolist() == [0, 2, 4, 6]
    graph.replay()
    assert x.tolist() == [0, 4, 8, 12]


def use_nccl():
    gpu.install()
    rank = dist.get_rank()
    x, arrived = numbers(f"cuda:{rank}") + rank, numbers(f"cuda:{rank}")
    with gpu.nccl_world("nccl", rank), recording() as log:
        for wrong, why in (("cpu", "type cpu"), (f"cuda:{1 - rank}", "on the rank of")):
            with pytest.raises(CudaError, match=why):
                dist.all_reduce(numbers(wrong))
        posts = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, arrived, 1 - rank)]
        (work,) = dist.batch_isend_irecv(posts)
        with pytest.raises(CudaError, match="races"):
            arrived.exp()
        work.wait()
        in_thread(lambda: dist.all_reduce(x))
    calls = [(e.name, e.thread) for e in log.entries if e.name.startswith("nccl")]
    assert calls == [("nccl.batch_isend_irecv", "MainThread"), ("nccl.all_reduce", "other_0")]
    return x.tolist(), arrived.tolist()


def test_nccl_carries_values_and_refuses_other_devices(ranks):
    sums = [1, 3, 5, 7]
    assert ranks(2).run(use_nccl) == [(sums, [1, 2, 3, 4]), (sums, [0, 1, 2, 3])]


def test_a_fake_world_echoes_and_counts_only_the_devices_calls():
    x, gathered = numbers(), torch.empty(8, 4, device="cuda")
    with gpu.fake_world(8, "cpu:gloo,cuda:nccl"), recording() as log:
        dist.all_gather(list(gathered), x, async_op=True).wait()
        dist.all_reduce(numbers("cpu"))
    assert (log.operations, log.waits) == (["nccl.all_gather"], [])
    assert gathered.tolist() == [[0, 1, 2, 3]] * 8
