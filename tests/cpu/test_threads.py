"""How the work is divided, and what each calling thread keeps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_backends.cpu import _kernels
from moe_contracts import Int4Format
from tests.cpu.cases import call, every_tile_height, random_layer

# K, H, I
SHAPES = {
    "granite": (8, 1024, 512),
    "qwen3-30b-a3b": (8, 2048, 768),
    "mixtral-8x7b": (2, 4096, 14336),
    "gpt-oss-20b": (4, 2880, 2880),
}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("model", SHAPES)
def test_one_token_divides_near_equally_among_64_threads(model):
    top_k, *outputs = SHAPES[model]
    for size in outputs:
        shares = _kernels.starting_shares(range(top_k), top_k, size // 16, 64)
        panels = [sum(count for *_, count in tasks) for tasks in shares]
        assert sum(panels) == top_k * size // 16
        assert max(panels) - min(panels) <= 1
        assert sum(panels) / 64 / max(panels) > 0.9


@pytest.mark.parametrize("threads", [1, 3, 64, 500])
def test_every_row_meets_every_panel_once(threads):
    ids = [3] * 200 + [-1, 0, 5, 5, 9]  # slot 9 does not exist
    done = [
        (row, panel)
        for tasks in _kernels.starting_shares(ids, 6, 11, threads)
        for first_row, rows, first_panel, panels in tasks
        for row in range(first_row, first_row + rows)
        for panel in range(first_panel, first_panel + panels)
    ]
    assert sorted(done) == [(row, panel) for row in range(203) for panel in range(11)]


@pytest.mark.parametrize(
    "options", [{}, {"weight_format": Int4Format(), "activation_format": "int8"}]
)
def test_bits_do_not_depend_on_the_number_of_threads(set_threads, options):
    layer = random_layer(300, 210, torch.bfloat16, **options)
    ctx = every_tile_height(layer.problem)
    set_threads(1)
    alone = layer.run(ctx)
    for threads in (2, 3, 7, 64):
        set_threads(threads)
        assert torch.equal(layer.run(ctx), alone), threads


def test_callers_on_several_threads_do_not_share_scratch():
    layer = random_layer(300, 210)
    calls = [every_tile_height(layer.problem) for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer.unit.run_moe, calls))
    assert all(
        torch.equal(y, layer.unit.run_moe(ctx)) for y, ctx in zip(results, calls, strict=True)
    )


def test_a_long_call_is_cut_to_fit_the_scratch():
    layer = random_layer(512, 1)
    x, ids = torch.randn(1000, 512), torch.randint(9, (1000, 8))
    short = layer.unit.run_moe(call(x, ids))
    long = layer.unit.run_moe(call(x.repeat(9, 1), ids.repeat(9, 1)))  # 170 MB if taken whole
    assert torch.equal(long, short.repeat(9, 1))
    assert 0 < _kernels.scratch_bytes() <= 64 * 2**20
