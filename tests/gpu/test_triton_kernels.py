"""The Triton kernels' results. They run in the interpreter, or on a GPU if that is off."""

import re
from dataclasses import replace

import pytest
import torch

from moe_contracts import MixedFormat, MoEBorrowedWeights
from moe_core.dialects.ggml import GGML_FORMATS
from moe_core.routing.top_k import route_in_torch
from moe_core.testing.catalog import FORMATS
from moe_core.testing.guards import GuardedAllocations
from moe_core.testing.inputs import EDGE_COUNTS, make_logits, make_routing_spec
from tests.gpu.cases import trial_of

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from moe_backends.triton_fused import TritonFusedMoE  # noqa: E402
from moe_backends.triton_fused.device import device_of  # noqa: E402
from moe_backends.triton_fused.forward import run_experts  # noqa: E402
from moe_backends.triton_fused.kernels.numerics import narrow  # noqa: E402
from moe_backends.triton_fused.kernels.packed import _LEVELS, _look_up_as_ptx, _moves_as_ptx  # noqa: E402
from moe_backends.triton_fused.plan import run_planned  # noqa: E402
from moe_backends.triton_fused.schedule import make_schedule, sort_wave  # noqa: E402
from moe_backends.triton_fused.tiles import REGIMES, Tile  # noqa: E402

pytestmark = pytest.mark.kernels

# One case for each family of tiles and each way of scaling.
KINDS = [
    "dtype=bf16",
    "format=fp8_channel,activation_format=fp8",
    "format=fp8_block,activation_format=fp8",
    "format=nvfp4",
    "dtype=fp16,format=int4-g32-zero-order-prescale",
    "dtype=fp32,activation=relu2",
    "format=fp8_block-32x64",
]
# The kit's block integers have shorter super-groups than these, which outlast a step.
BLOCK_TYPES = {name: f for name, f in GGML_FORMATS.items() if f.name == "block_int"}
# Gate, up and down. Alone, each would take another family of tiles than its neighbour.
MIXTURES = [
    "int4-g32-zero-order-prescale unquantized block_int-2-g16-super-offset",
    "unquantized int4-g32-zero-order-prescale unquantized",
    "unquantized unquantized fp8_channel",
    "fp8_block nvfp4 unquantized",
]


def triton_trial(device, case, **changes):
    return trial_of("TritonFusedMoE", device, case, **changes)


def run_with(trial, choice, sm=None, most_scratch=None):
    """With scratch that starts as NaN and lies between guards."""
    unit, gpu = trial.layer.backend, device_of(trial.device)
    with GuardedAllocations() as memory:
        ctx = trial.context(unit, trial.batch)
        y = run_experts(unit._experts, ctx, choice, most_scratch, replace(gpu, sm=sm or gpu.sm))
    assert memory.overrun() is None
    trial.verify(y, trial.expected)


def edge_trial(device, kind):
    edges = {"experts": 8, "top_k": 1, "ids": "edges", "tokens": sum(EDGE_COUNTS[:8]) + 3}
    return triton_trial(device, kind, bias=True, hidden=48, width=16, **edges)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("kind", KINDS[:6])
def test_every_tile_on_counts_round_its_edges(device, kind, regime):
    run_with(edge_trial(device, kind), regime)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_prefill_tiles_of_chips_with_less_shared_memory(device, kind):
    run_with(edge_trial(device, kind), "prefill", sm=89)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_tile_on_one_token_and_widths_that_end_in_a_partial_tile(device, kind, regime):
    sizes = {"hidden": 80, "width": 80} if "fp32" in kind else {"hidden": 272, "width": 144}
    trial = triton_trial(device, kind, experts=2, top_k=2, tokens=1, bias=True, **sizes)
    trial.batch.ids[0] = torch.tensor([-1, 1])
    trial.batch.weights[0, 0] = torch.nan
    run_with(trial, regime)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("kind", [KINDS[0], *KINDS[2:5]])
def test_split_k_with_more_and_fewer_steps_than_splits(device, kind, tokens):
    sizes = {"hidden": 48, "width": 656 if tokens == 1 else 144}
    trial = triton_trial(device, kind, experts=3, top_k=3, tokens=tokens, bias=True, **sizes)
    trial.batch.ids[0, 0], trial.batch.weights[0, 0] = -1, torch.nan
    run_with(trial, "decode_split_k")


@pytest.mark.parametrize(
    ("kind", "variant"),
    [(KINDS[0], "dynamic"), (KINDS[2], "small"), (KINDS[3], "tma")],
)
def test_the_variants_of_prefill(device, kind, variant):
    run_with(edge_trial(device, kind), f"prefill_{variant}")


@pytest.mark.parametrize("kind", [KINDS[3], KINDS[4], KINDS[6]])
def test_packed_weights_through_tma_over_several_groups(device, kind):
    trial = triton_trial(device, kind, experts=2, top_k=2, tokens=3, hidden=80, width=144)
    run_with(trial, "prefill_tma")


@pytest.mark.parametrize(
    ("dtype", "choice"), [("fp32", "decode"), ("fp16", "batch"), ("bf16", "prefill_tma")]
)
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_ggufs_types_on_a_super_group_and_a_part_of_one(device, monkeypatch, name, dtype, choice):
    monkeypatch.setitem(FORMATS, name, BLOCK_TYPES[name])
    case = "experts=2,top_k=1,tokens=3,hidden=352,width=32,bias"
    run_with(triton_trial(device, case, format=name, dtype=dtype), choice)


@pytest.mark.parametrize("name", ["Q2_K", "Q6_K", "IQ4_XS"])
def test_split_k_inside_a_super_group(device, monkeypatch, name):
    monkeypatch.setitem(FORMATS, name, BLOCK_TYPES[name])
    trial = triton_trial(device, "experts=2,top_k=1,tokens=1,hidden=32,width=544", format=name)
    run_with(trial, "decode_split_k")


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_projections_of_different_formats_share_one_schedule(device, monkeypatch, mixture, regime):
    w1, w3, w2 = (FORMATS[name] for name in mixture.split())
    monkeypatch.setitem(FORMATS, "mixture", MixedFormat(w1=w1, w3=w3, w2=w2))
    # The one expert gets more rows than any tile has.
    case = "format=mixture,experts=1,top_k=1,tokens=131,hidden=96,width=32,bias"
    run_with(triton_trial(device, case), regime)


@pytest.mark.parametrize("share_here", [0, 0.3, 1])
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[2], KINDS[4]])
def test_waves_give_the_right_answer_however_many_pairs_are_local(device, kind, share_here):
    trial = triton_trial(device, kind, experts=3, top_k=3, tokens=14, hidden=32, width=32)
    is_away = torch.rand(14, 3, generator=torch.Generator().manual_seed(0)) >= share_here
    trial.batch.ids[is_away] = -1
    run_with(trial, "decode", most_scratch=2000)  # 7 to 15 rows, for 42 pairs


def plan_sort(plan, ids, weights, slots, most_rows, wave):
    plan.scratch = plan.output
    tile = Tile(2, 32, 32, 4, 3)
    schedule = make_schedule(plan, ids, weights, slots, tile, most_rows)
    sort_wave(plan, schedule, ids, weights, slots, tile, wave)


def sort(device, tokens, top_k, slots, most_rows, wave=0):
    """The ids and weights, and every tensor that the sort makes."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(-1, slots, (tokens, top_k), generator=generator, dtype=torch.int32)
    weights = torch.rand(ids.shape, generator=generator)
    tensors = ids.to(device), weights.to(device)
    with GuardedAllocations() as memory:
        made = run_planned(device_of(device), plan_sort, tensors, (slots, most_rows, wave))
    assert memory.overrun() is None
    return ids, weights, *(tensor.cpu() for tensor in made)


@pytest.mark.parametrize(("tokens", "top_k", "slots"), [(16, 32, 33), (171, 3, 4), (1100, 8, 3)])
def test_the_sort_is_stable_and_its_tiles_cover_each_slot(device, tokens, top_k, slots):
    ids, weights, *made = sort(device, tokens, top_k, slots, tokens * top_k)
    totals, found_tiles, found_pairs, found_weights, positions = made[:5]
    pairs, tiles = [], []
    for slot in range(slots):
        own = (ids.flatten() == slot).nonzero().flatten().tolist()
        end = len(pairs) + len(own)
        tiles += [[slot, first, end] for first in range(len(pairs), end, 2)]
        pairs += own
    assert totals.tolist() == [len(tiles), len(pairs)]
    assert found_tiles[: len(tiles)].tolist() == tiles
    assert found_pairs[: len(pairs)].tolist() == pairs
    assert positions[pairs].tolist() == [*range(len(pairs))]
    assert torch.equal(found_weights[: len(pairs)], weights.flatten()[pairs])


@pytest.mark.parametrize(("tokens", "top_k", "most_rows"), [(40, 5, 10), (2100, 8, 3000)])
def test_waves_are_as_few_as_hold_the_local_pairs_and_about_equal(device, tokens, top_k, most_rows):
    ids, _, bounds, totals, _, pairs, *_ = sort(device, tokens, top_k, 2, most_rows, wave=1)
    assert bounds[0] == 0 and bounds[-1] == tokens and (bounds.diff() >= 0).all()
    sizes = [int((wave >= 0).sum()) for wave in ids.split(bounds.diff().tolist()) if len(wave)]
    needed = -(-sum(sizes) // (most_rows - top_k + 1))
    assert len(sizes) <= needed  # the rest of a wave's last token may leave none for the last wave
    assert max(sizes) <= -(-sum(sizes) // needed) + top_k - 1 <= most_rows
    second = [p for p in range(bounds[1] * top_k, bounds[2] * top_k) if ids.flatten()[p] >= 0]
    assert sorted(pairs[: totals[1]].tolist()) == second


@pytest.mark.parametrize("routing", ["softmax-renormalized", "sigmoid-biased-grouped"])
def test_routing_at_the_most_experts_and_choices(device, routing):
    trial = triton_trial(device, "experts=1024,top_k=32,tokens=70", routing=routing)
    spec, logits = make_routing_spec(trial.case), make_logits(trial.case)
    bias = None if spec.selection_bias is None else spec.selection_bias.to(device)
    unit = triton_trial(device, "dtype=bf16").build().backend
    ids, weights = unit.route(replace(spec, selection_bias=bias), logits.to(device))
    right_ids, right_weights = route_in_torch(spec, logits)
    assert torch.equal(ids.cpu(), right_ids)
    torch.testing.assert_close(weights.cpu(), right_weights, rtol=2e-6, atol=0)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(device, axis):
    trial = triton_trial(device, "experts=3,top_k=3,hidden=3,width=3,tokens=2")
    # Only 81 elements are ever touched, so on the CPU this takes no memory.
    storage = torch.empty(2**31 + 81, dtype=torch.bfloat16, device=device)
    strides = [3, 1]
    strides.insert(axis, 2**30)
    views = {}
    for index, name in enumerate(("w1", "w3", "w2")):
        values = torch.stack([trial.experts.read(e)[f"{name}.weight"] for e in range(3)])
        views[name] = storage.as_strided((3, 3, 3), strides, 27 * index).copy_(values)
    ctx = trial.context(None, trial.batch)
    y = TritonFusedMoE.run_borrowed(trial.problem, MoEBorrowedWeights(**views), ctx)
    trial.verify(y, trial.expected)


@pytest.mark.parametrize("key", ["fp8_block:w3.weight", "mxfp8:w2.weight", "nvfp4:w1.weight_scale"])
def test_a_nan_in_packed_weights_is_not_read_as_a_number(device, key):
    weight_format, key = key.split(":")
    trial = triton_trial(device, "experts=2,top_k=1,tokens=4", format=weight_format)
    weights = trial.experts.by_key()
    weights[f"1.{key}"].view(torch.uint8)[5, 1] = 0x7F
    trial.layer.load_weights(weights)
    trial.batch.ids[:, 0] = torch.tensor([0, 1, 1, 0])
    assert trial.run(trial.batch).isnan().any(dim=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("x", lambda x: x.float(), "x is torch.float32"),
        ("x", lambda x: x[:, :32].contiguous(), r"expected torch.bfloat16 \[13, 64\]"),
        ("x", lambda x: x.to("meta"), "x must be contiguous and on .*, but is on meta"),
        ("slot_ids", lambda ids: ids.long(), "slot_ids is torch.int64"),
        ("weights", lambda weights: weights.T.contiguous().T, "weights must be contiguous"),
    ],
)
def test_a_wrong_buffer_never_reaches_a_kernel(device, field, spoil, message):
    trial = triton_trial(device, "dtype=bf16")
    ctx = trial.context(None, trial.batch)
    with pytest.raises((ValueError, RuntimeError), match=message):
        trial.layer.backend.run_moe(replace(ctx, **{field: spoil(getattr(ctx, field))}))


@triton.jit
def _round(values, out, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(out + index, narrow(tl.load(values + index), out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_rounding_has_torchs_bits(device, dtype):
    # Twelve significant bits give exact ties, and the exponents reach e4m3's subnormals.
    generator = torch.Generator().manual_seed(0)
    digits = torch.randint(-3584, 3585, (4096,), generator=generator)
    values = digits * torch.randint(-22, -2, (4096,), generator=generator).float().exp2()
    out = torch.empty(4096, dtype=dtype, device=device)
    _round[(1,)](values.to(device), out, 4096)
    assert torch.equal(out.cpu().view(torch.uint8), values.to(dtype).view(torch.uint8))


def permute_bytes(low, high, selectors):
    """PTX's prmt. A selector's top bit would spread the byte's sign, which no caller wants."""
    assert not torch.as_tensor(selectors & 0x8888).any()
    result = 0
    for place in range(4):
        index = torch.as_tensor(selectors >> 4 * place & 7)
        result |= (torch.where(index < 4, low, high) >> index % 4 * 8 & 0xFF) << 8 * place
    return result


def run_ptx(text, operand):
    registers = {"$1": operand}
    operations = {
        "shl": lambda a, b: (a << b) & 0xFFFFFFFF,
        "shr": lambda a, b: a >> b,
        "and": lambda a, b: a & b,
        "or": lambda a, b: a | b,
        "prmt": permute_bytes,
    }
    for name, target, sources in re.findall(r"(\w+)\.b32 (\S+), ([^;]+);", text):
        values = (int(s) if s.isdigit() else registers[s] for s in sources.split(", "))
        registers[target] = operations[name](*values)
    return registers["$0"]


@pytest.mark.parametrize(
    ("bits", "fields"),
    [
        (4, lambda low: (6 - low, 0x01C0, 12 - low, 0x8000, 0)),
        (8, lambda low: (4 - low, 0x07F0, 8 - low, 0x8000, 0)),
        (2, lambda low: (-low, 0x0003, 0, 0, 0x4300)),
        (4, lambda low: (-low, 0x000F, 0, 0, 0x4300)),
        (8, lambda low: (-low, 0x007F, 0, 0, 0x4300)),
        (8, lambda low: (-low, 0x0080, 0, 0, 0x4300)),
    ],
)
def test_the_assembly_treats_two_words_as_the_interpreter_treats_one(bits, fields):
    """The interpreter runs no assembly, so its text is evaluated here, on every word."""
    words = torch.arange(2**16)
    for low in range(0, 16, bits):
        shift_a, mask_a, shift_b, mask_b, ones = fields(low)
        alone = (words << 16 + shift_a >> 16) & mask_a | (words << 16 + shift_b >> 16) & mask_b
        alone |= ones
        text = _moves_as_ptx(*fields(low))
        for neighbour in (0, 0xFFFF):
            assert torch.equal(run_ptx(text, words | neighbour << 16) & 0xFFFF, alone)
            assert torch.equal(run_ptx(text, words << 16 | neighbour) >> 16, alone)


@pytest.mark.parametrize("byte", [0, 1])
def test_the_assembly_looks_up_ggmls_nonlinear_levels(byte):
    levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
    codes = torch.cartesian_prod(*[torch.arange(16)] * 4)  # two in this byte of each of two words
    used = (codes << torch.tensor([0, 4, 16, 20])).sum(dim=1) << 8 * byte
    for other_bytes in (0, 0xFF00FF00 >> 8 * byte):
        found = run_ptx(_look_up_as_ptx(byte, _LEVELS.value), used | other_bytes)
        found = found[:, None] >> torch.tensor([0, 8, 16, 24]) & 0xFF
        assert torch.equal(found - 128, torch.tensor(levels)[codes])
