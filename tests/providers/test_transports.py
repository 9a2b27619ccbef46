"""The strategies that call DeepEP and FlashInfer, on gloo ranks that each hold a double."""

from importlib import metadata
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet

from moe_contracts import MoEEnvironment
from moe_core import ConfigurableMoE, Mapping, MoEResolutionError
from moe_core.resolution.plan import SimulatedConfig
from moe_core.routing import RenormalizeMoeRoutingMethod
from moe_core.testing.strategies import strategy_named
from tests.providers.extras import requirement_of
from tests.providers.transports import (
    HOPPER,
    TRANSPORTS,
    RanksWithDouble,
    calls_to_double,
    check_with_double,
)

pytestmark = pytest.mark.providers


def layer_with(method, environment=HOPPER, dtype=torch.bfloat16):
    mapping = Mapping(2, dist.get_rank(), tp_size=2, moe_ep_size=2, enable_attention_dp=True)
    config = SimulatedConfig(
        environment=environment,
        moe_backend="VanillaMoE",
        mapping=mapping,
        moe_max_num_tokens=16,
    )
    options = {"model_config": config, "communication_method": method}
    return ConfigurableMoE(RenormalizeMoeRoutingMethod(2), 4, 256, 16, dtype, **options)


def on_two_ranks(name, fn, *args):
    with RanksWithDouble(2, name) as pool:
        return pool.run(fn, *args)


@pytest.mark.parametrize(("ranks", "sm"), [(2, 100), (3, 90), (4, 90)])
@pytest.mark.parametrize("name", TRANSPORTS)
def test_it_keeps_the_contract(name, ranks, sm):
    report = check_with_double(name, ranks, sm)
    assert report.passed, report.describe()
    assert report.label == "interface checked"
    assert {"values", "sharing", "ranks"} <= report.evidence.passed.keys()


def refusal(name, options):
    with pytest.raises(MoEResolutionError) as caught:
        layer_with(name, **options)
    return str(caught.value)


def choice_and_refusals(name):
    cases = [{"dtype": torch.float32}, {"environment": MoEEnvironment(device_type="cuda", sm=70)}]
    return layer_with(None).resolution.communication.strategy, [refusal(name, c) for c in cases]


@pytest.mark.parametrize("name", TRANSPORTS)
def test_auto_leaves_it_alone_and_a_refusal_names_its_cause(name):
    for chosen, (dtype, sm) in on_two_ranks(name, choice_and_refusals, name):
        assert chosen == "ALLGATHER"
        assert "fp32" in dtype and "not SM 70" in sm


def refusal_if_rank_1_adds_wrongly(name):
    strategy = strategy_named(name)
    combine = strategy.combine

    def doubling(self, dispatched, rows, output_dtype):
        return combine(self, dispatched, rows * (1 + dist.get_rank()), output_dtype)

    with mock.patch.object(strategy, "combine", doubling):
        return refusal(name, {})


@pytest.mark.parametrize("name", TRANSPORTS)
def test_a_provider_that_differs_from_alltoall_is_refused_on_all_ranks(name):
    for message in on_two_ranks(name, refusal_if_rank_1_adds_wrongly, name):
        assert "differ from ALLTOALL's" in message


def calls_by_two_layers(name):
    calls = calls_to_double(name, HOPPER.sm)
    layer = layer_with(name)
    first = len(calls)
    layer_with(name)
    assert len(calls) == first, "the second layer has the first's buffer and its probe"
    layer.comm.close()
    return {call.name.rpartition(".")[2] for call in calls}


@pytest.mark.parametrize("name", TRANSPORTS)
def test_layers_share_a_buffer_and_one_probe(name):
    for called in on_two_ranks(name, calls_by_two_layers, name):
        assert {"dispatch", "combine", "destroy"} <= called


@pytest.mark.parametrize("name", TRANSPORTS, ids=["deepep", "flashinfer"])  # run.sh picks by these
def test_the_installed_version_is_the_declared_one(name):
    """The one whose signatures doubles/checks compares with the double's."""
    (provider,) = strategy_named(name).providers
    version = metadata.version(provider.distributions[0])
    assert version in SpecifierSet(provider.versions) & requirement_of(provider).specifier
