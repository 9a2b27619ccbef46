"""Provider units on two ranks, through the whole layer, with each rank holding a double."""

import gc
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from moe_core import ConfigurableMoE, Mapping, QuantConfig
from moe_core.resolution import detect_environment
from moe_core.resolution.plan import SimulatedConfig
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.providers.kernels import KERNELS, RIGHT, double_for

pytestmark = pytest.mark.providers


def layer_for(kernel, environment=None, mapping=None):
    quant = QuantConfig(
        weight_format=kernel.weight_format, activation_format=kernel.activation_format
    )
    layer = ConfigurableMoE(
        RenormalizeMoeRoutingMethod(top_k=2),
        kernel.num_experts,
        kernel.hidden_size,
        kernel.width,
        kernel.dtype,
        activation=kernel.activation,
        bias=kernel.bias,
        model_config=SimulatedConfig(
            environment=environment or detect_environment(torch.device("cpu")),
            moe_backend=kernel.unit,
            quant_config=quant,
            mapping=mapping or Mapping(),
            moe_max_num_tokens=8,
        ),
    )
    layer.load_experts(kernel.expert)
    return layer


def errors_on_this_rank(name):
    """Three experts leave a slot empty. The second call has chunks, and leaves rank 1 idle."""
    kernel, rank, errors = KERNELS[name], dist.get_rank(), []
    mapping = Mapping(2, rank, tp_size=2, moe_ep_size=2, enable_attention_dp=True)
    reference = layer_for(replace(kernel, unit="VanillaMoE"))
    generator = torch.Generator().manual_seed(rank)
    with double_for(name).installed(sm=kernel.sm):
        layer = layer_for(kernel, kernel.environment(), mapping)
        for counts in ([3, 4], [11, 0]):
            x = torch.randn(counts[rank], kernel.hidden_size, generator=generator).to(kernel.dtype)
            logits = torch.randn(len(x), kernel.num_experts, generator=generator)
            y = layer(x, logits, all_rank_num_tokens=counts).float()
            expected = reference(x, logits).float()
            assert y.shape == x.shape
            if len(x):
                errors.append(((y - expected).norm() / expected.norm()).item())
    return errors


@pytest.mark.parametrize(
    "name",
    [
        "deepgemm-mega-fp8",
        "deepgemm-mega-mxfp4",
        "deepgemm-fp8-90",
        "flashinfer-mega",
        "flashinfer-gen-fp8",
        "flashinfer-b12x",
        "marlin-nvfp4",
        "trtllm-fp8",
    ],
)
def test_two_ranks_give_the_answer_of_one(ranks, name):
    first, second = ranks(2).run(errors_on_this_rank, name)
    assert max(*first, *second) < RIGHT[KERNELS[name].activation_format]


def allocations_after_one_rank_dropped_its_layer():
    kernel, rank = KERNELS["deepgemm-mega-fp8"], dist.get_rank()
    mapping = Mapping(2, rank, tp_size=2, moe_ep_size=2, enable_attention_dp=True)
    x, logits = torch.ones(1, kernel.hidden_size, dtype=kernel.dtype), torch.ones(1, 3)

    def used_layer():
        layer = layer_for(kernel, kernel.environment(), mapping)
        layer(x, logits, all_rank_num_tokens=[1, 1])
        return layer

    with double_for("deepgemm").installed(sm=kernel.sm) as calls:
        layers = [used_layer(), used_layer()]
        shared = sum("get_symm_buffer" in call.name for call in calls)
        calls.clear()  # they hold the buffer too
        if rank == 1:
            layers.clear()
            gc.collect()
        used_layer()
        return shared, sum("get_symm_buffer" in call.name for call in calls)


def test_ranks_share_and_allocate_exchange_buffers_together(ranks):
    assert ranks(2).run(allocations_after_one_rank_dropped_its_layer) == [(1, 1), (1, 1)]
