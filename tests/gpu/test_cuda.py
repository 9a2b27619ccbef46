"""What only a GPU can show. The kit's `capture`, `compile` and `scratch` checks add to these."""

import pytest
import torch

from moe_core import ConfigurableMoE, load_moe_block
from moe_core.testing.guards import unwritten_memory_is_nan
from moe_core.testing.inputs import EDGE_COUNTS, Batch, make_batch, make_logits
from moe_core.testing.trial import Refused
from tests.gpu.cases import trial_of

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
CUDA = torch.device("cuda", 0)
UNITS = ["TritonFusedMoE", "CutlassFusedMoE", "DenseGEMMFusedMoE"]
CASE = "experts=8,top_k=2,hidden=256,width=128"
TOKENS = [1, 4, 100, 1000]  # one token, then each of Triton's tiles
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
DELAY = 10**8  # clock cycles: far longer than the host needs for a call


def loaded(unit, case=CASE, **changes):
    trial = trial_of(unit, CUDA, case, **changes)
    try:
        return trial, trial.layer
    except Refused as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("unit", UNITS)
def test_forward_never_waits_for_the_device(unit, tokens):
    trial, layer = loaded(unit, tokens=tokens)
    x, logits = trial.batch.x.cuda(), make_logits(trial.case).cuda()
    first = layer(x, logits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = layer(x, logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("unit", UNITS)
def test_a_graph_survives_a_larger_eager_call(unit, tokens):
    trial, layer = loaded(unit, tokens=tokens)
    inputs = trial.batch.on(CUDA)
    layer.forward_routed(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.forward_routed(*inputs)

    trial.run(make_batch(trial.case.but(tokens=4096)))
    torch.cuda.empty_cache()
    guards = [torch.ones(2**power, device=CUDA) for power in range(7, 23) for _ in range(4)]
    for ids in ("holes", "none", "skewed"):
        other = make_batch(trial.case.but(ids=ids, seed=1))
        for captured, new in zip(inputs, other.on(CUDA), strict=True):
            captured.copy_(new)
        graph.replay()
        trial.verify(y, trial.expect(other), ids)
    assert all((guard == 1).all() for guard in guards)


@pytest.mark.parametrize("tokens", TOKENS)
def test_chained_launches_keep_their_order(tokens):
    """Layers in a graph overlap their launches, and reuse each other's scratch at once."""
    trial, layer = loaded("TritonFusedMoE", tokens=tokens)
    x, logits = trial.batch.x.cuda(), make_logits(trial.case).cuda()

    def stack(after_each):
        outputs = []
        for shift in range(16):
            outputs.append(layer(x, logits.roll(shift, dims=1)))
            after_each()
        return torch.stack(outputs)

    one_at_a_time = stack(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = stack(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(overlapped, one_at_a_time)


@pytest.mark.parametrize("unit", UNITS)
def test_unwritten_rows_and_idle_experts_add_nothing(unit):
    trial, layer = loaded(unit, experts=4, top_k=1, tokens=8)
    ids = torch.tensor([0, -1, 2, 0, -1, 0, 2, -1], dtype=torch.int32)[:, None]
    batch = Batch(trial.batch.x, ids, torch.where(ids < 0, torch.nan, trial.batch.weights))
    weights = trial.experts.by_key()
    # The dense unit refuses NaN in w2 on loading.
    for name in ("w1", "w3") if unit == "DenseGEMMFusedMoE" else ("w1", "w3", "w2"):
        for idle in (1, 3):
            weights[f"{idle}.{name}.weight"].fill_(torch.nan)
    layer.load_weights(weights)
    for _ in range(2):
        with unwritten_memory_is_nan():
            y = trial.run(batch)
        trial.verify(y, trial.expect(batch))
        assert not y[[1, 4, 7]].any()


@pytest.mark.parametrize("unit", UNITS)
def test_counts_round_tile_edges(unit):
    trial, _ = loaded(unit, experts=len(EDGE_COUNTS), top_k=1, ids="edges", tokens=sum(EDGE_COUNTS))
    trial.verify(trial.run(trial.batch), trial.expected)


@pytest.mark.parametrize("unit", UNITS[:2])
def test_scratch_of_more_than_2_to_the_31_elements(unit):
    trial, _ = loaded(unit, "experts=8,top_k=8,hidden=8192,width=16,tokens=8,chunk=33000")
    x, ids, weights = (t.repeat(33000 // 8, 1) for t in trial.batch.on(CUDA))
    y = trial.layer.forward_routed(x, ids, weights)
    trial.verify(y[:8], trial.expected)
    trial.verify(y[-8:], trial.expected)


@pytest.mark.parametrize("tokens", [1, 20000])
@pytest.mark.parametrize("unit", UNITS[:2])
def test_weights_of_more_than_2_to_the_31_elements(unit, tokens):
    trial, _ = loaded(unit, "experts=1,top_k=1,hidden=4096,width=1024,tokens=1")
    layer = trial_of(unit, CUDA, str(trial.case), experts=257, chunk=20000).build()
    real = {key: tensor.cuda() for key, tensor in trial.experts.read(0).items()}
    idle = {key: torch.zeros_like(tensor) for key, tensor in real.items()}
    layer.load_experts(lambda expert: real if expert == 256 else idle)
    x, ids, weights = (t.repeat(tokens, 1) for t in trial.batch.on(CUDA))
    trial.verify(layer.forward_routed(x, ids + 256, weights)[-1:], trial.expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("unit", UNITS)
def test_compiled_equals_eager(unit, mode):
    trial, layer = loaded(unit)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, z: x + layer(x, z), fullgraph=True, dynamic=True, mode=mode)
    for tokens in (7, 33, 7, 7):
        case = trial.case.but(tokens=tokens)
        x, logits = make_batch(case).x.cuda(), make_logits(case).cuda()
        assert torch.equal(compiled(x, logits), x + layer(x, logits))


def test_a_new_batch_size_compiles_nothing(monkeypatch):
    import triton

    trial, layer = loaded("TritonFusedMoE")

    def call(tokens):
        case = trial.case.but(tokens=tokens)
        layer(make_batch(case).x.cuda(), make_logits(case).cuda())

    for tokens in TOKENS:
        call(tokens)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
    )
    for tokens in (2, 3, 16, 17, 32, 33, 128, 255, 256, 257, 4096):
        call(tokens)
    assert not compiled


def test_a_layer_runs_on_a_second_stream():
    """Its input arrives late on that stream, so a launch on any other would read NaN."""
    trial, layer = loaded("TritonFusedMoE", tokens=4)
    x, logits = trial.batch.x.cuda(), make_logits(trial.case).cuda()
    expected, late, side = layer(x, logits), torch.full_like(x, torch.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
        y = layer(late.copy_(x), logits)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def small_model(folder):
    """A random Qwen2-MoE, which has a shared expert. It is saved in `folder`."""
    import transformers

    config = transformers.Qwen2MoeConfig(
        vocab_size=64, hidden_size=64, num_hidden_layers=1, initializer_range=0.1,
        num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2,
        moe_intermediate_size=32, shared_expert_intermediate_size=32,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.Qwen2MoeForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def test_the_transformers_loader_gives_the_originals_logits(tmp_path):
    original, ids = small_model(tmp_path), torch.arange(5)[None]
    from moe_core.hf import load_model

    expected = original(ids).logits
    model = load_model(tmp_path, "float32", CUDA)
    (layer,) = (module for module in model.modules() if isinstance(module, ConfigurableMoE))
    assert layer.resolution.winner == "TritonFusedMoE"
    torch.testing.assert_close(model(ids.to(CUDA)).logits.cpu(), expected, **CLOSE)


@torch.no_grad()
def test_the_transformers_plug_in_gives_the_originals_logits(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")
    import moe_core.hf  # noqa: F401

    model, ids = small_model(tmp_path), torch.arange(5)[None]
    expected = model(ids).logits
    model.to(CUDA).set_experts_implementation("moe_core")
    torch.testing.assert_close(model(ids.to(CUDA)).logits.cpu(), expected, **CLOSE)


@torch.no_grad()
def test_a_transformers_block_joins_its_second_stream(tmp_path):
    small_model(tmp_path)
    block = load_moe_block(tmp_path, 0, torch.bfloat16, CUDA)
    x = torch.randn(3, 64).to(CUDA, torch.bfloat16)
    expected = block.experts(x, block.router(x)) + block.shared_expert(x)
    streams = []

    def delay(*_):
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(DELAY)

    block.shared_expert.register_forward_pre_hook(delay)
    block(-x)  # so that the second stream's memory holds another answer
    late = torch.full_like(x, torch.nan)
    torch.cuda._sleep(2 * DELAY)
    assert torch.equal(block(late.copy_(x)), expected)
    assert torch.cuda.current_stream() not in streams

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(x)
    graph.replay()
    assert torch.equal(y, expected)
