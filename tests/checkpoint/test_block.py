"""A loaded block as a module: compiled, cast, and spread over ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from moe_core import Mapping, ModelConfig, MoERankError
from moe_core.checkpoint import load_moe_block
from moe_core.checkpoint.tensor_file import FileTensor
from moe_core.dense.linear import KernelLinear, cpu_emulates
from tests.checkpoint import tiny


def test_it_compiles_whole_and_leaves_inputs_and_earlier_outputs_alone(qwen):
    block = load_moe_block(qwen, 1)
    compiled = torch.compile(lambda x: x + block(x), fullgraph=True, backend="aot_eager")
    results = []
    for count in (1, 7, 0, 33):
        x = tiny.tokens(count, 160)
        with torch.overrides.BaseTorchFunctionMode():  # so that it too takes torch's products
            expected = x + block(x)
        results.append((compiled(x), expected))
        assert torch.equal(x, tiny.tokens(count, 160))
    for y, expected in results:
        torch.testing.assert_close(y, expected)


def test_the_routed_scale_applies_once_and_not_to_the_shared_expert(tmp_path):
    sizes = {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    model = tiny.build("glm4_moe", **sizes)
    # On a row of ones, gate = up = 32, and silu(32) * 32 = 1024 in each of 16 hidden units.
    for name, tensor in model.model.layers[1].mlp.named_parameters():
        if "expert" in name:
            tensor.fill_((10 if "shared" in name else 1) / 16384 if "down" in name else 1)
    model.save_pretrained(tmp_path)
    y = load_moe_block(tmp_path, 1)(torch.ones(1, 32))
    torch.testing.assert_close(y, torch.full((1, 32), 12.5))


def test_casting_a_copy_keeps_the_router_in_fp32(qwen):
    block, x = load_moe_block(qwen, 1), tiny.tokens(5, 160).bfloat16()
    narrow = copy.deepcopy(block).bfloat16()
    assert torch.equal(narrow.router.weight, block.router.weight)
    assert torch.equal(narrow(x), load_moe_block(qwen, 1, dtype="bfloat16")(x))


def test_it_comes_back_from_the_meta_device(qwen):
    block, x = load_moe_block(qwen, 1), tiny.tokens(5, 160)
    twin = copy.deepcopy(block).to("meta").to_empty(device="cpu")
    twin.load_state_dict(block.state_dict())
    assert torch.equal(twin(x), block(x))


def test_a_dict_is_no_model_config(qwen):
    with pytest.raises(TypeError, match="must be a ModelConfig, got dict"):
        load_moe_block(qwen, 1, model_config={"moe_backend": "CPU"})


def test_autocast_does_not_reach_the_router(qwen):
    router, x = load_moe_block(qwen, 1).router, tiny.tokens(5, 160)
    with torch.autocast("cpu", torch.bfloat16):
        logits = router(x)
    assert torch.equal(logits, router(x))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_widened_product_is_rounded_once(dtype, rows):
    linear = KernelLinear(2048, 1100, dtype=dtype).requires_grad_(False)
    x = tiny.tokens(1, rows, 2048).to(dtype)
    exact = F.linear(x.double(), linear.weight.double(), linear.bias.double())
    assert linear(x).dtype == dtype
    torch.testing.assert_close(linear(x).double(), exact, rtol=torch.finfo(dtype).eps, atol=4e-3)


def _on_a_rank(folder, layout, x, counts, pad):
    rank = dist.get_rank()
    mapping = Mapping(2, rank, tp_size=2, enable_attention_dp=counts is not None, **layout)
    read, origins = FileTensor.read, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileTensor, "read", lambda self: origins.append(self.origin) or read(self))
        block = load_moe_block(folder, 1, model_config=ModelConfig(mapping=mapping))
    if counts is not None:
        x = x.split(counts)[rank]
        x = F.pad(x, (0, 0, 0, max(counts) - len(x)), value=torch.nan)[None] if pad else x
    y = block(x, all_rank_num_tokens=counts, use_dp_padding=pad)
    return y, {int(origin.split(".")[-3]) for origin in origins if ".mlp.experts." in origin}


@pytest.mark.parametrize("layout", [{"moe_ep_size": 2}, {"moe_tp_size": 2}], ids=["ep", "tp"])
@pytest.mark.parametrize(("counts", "pad"), [(None, False), ([0, 5], False), ([4, 1], True)])
def test_ranks_agree_with_one_rank_and_read_their_own_experts(layout, counts, pad, qwen, ranks):
    x = tiny.tokens(5, 160)
    expected = load_moe_block(qwen, 1)(x)
    outputs, experts = zip(*ranks(2).run(_on_a_rank, qwen, layout, x, counts, pad), strict=True)
    for y in outputs if counts is None else [torch.cat(outputs)]:
        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)
    assert experts == (({0, 1}, {2}) if "moe_ep_size" in layout else ({0, 1, 2},) * 2)


def _load_where_one_rank_lacks_the_files(folder):
    rank = dist.get_rank()
    config = ModelConfig(mapping=Mapping(2, rank, tp_size=2))
    with pytest.raises((FileNotFoundError, MoERankError)) as caught:
        load_moe_block(folder / "absent" if rank else folder, 1, model_config=config)
    return str(caught.value)


def test_a_file_that_one_rank_lacks_fails_on_all(qwen, ranks):
    for message in ranks(2).run(_load_where_one_rank_lacks_the_files, qwen):
        assert "no such folder" in message


def test_a_torch_without_onednn_emulates_16_bit_products(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert cpu_emulates(torch.bfloat16)


def test_a_block_on_meta_and_in_shared_memory(tmp_path):
    tiny.build("qwen2_moe").save_pretrained(tmp_path)
    block = load_moe_block(tmp_path, 1).share_memory()
    assert block.router.weight.is_shared()
    assert block.to("meta")(tiny.tokens(3, 32).to("meta")).shape == (3, 32)
