"""The strategies that call DeepEP and FlashInfer, on gloo ranks that each hold a double."""

import inspect
import pkgutil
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
# run.sh picks a provider's tests by these ids.
each_transport = pytest.mark.parametrize("name", TRANSPORTS, ids=["deepep", "flashinfer"])


def layer_with(method, environment=HOPPER, dtype=torch.bfloat16, **options):
    mapping = Mapping(2, dist.get_rank(), tp_size=2, moe_ep_size=2, enable_attention_dp=True)
    config = SimulatedConfig(
        environment=environment,
        moe_backend="VanillaMoE",
        mapping=mapping,
        communication_method=method,
        moe_max_num_tokens=16,
        **options,
    )
    return ConfigurableMoE(RenormalizeMoeRoutingMethod(2), 4, 256, 16, dtype, model_config=config)


def on_two_ranks(name, fn, *args):
    with RanksWithDouble(2, name) as pool:
        return pool.run(fn, *args)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", TRANSPORTS)
def test_it_keeps_the_contract(name, ranks):
    report = check_with_double(name, ranks)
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
        assert chosen == "ALLTOALL"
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
    calls = calls_to_double(name)
    layer = layer_with(name)
    first = len(calls)
    layer_with(name)
    assert len(calls) == first, "the second layer has the first's buffer and its probe"
    layer.comm.close()
    return [(call.name, len(call.args), sorted(call.kwargs)) for call in calls]


@each_transport
def test_our_calls_bind_to_the_installed_provider(name):
    (provider,) = strategy_named(name).providers
    version = metadata.version(provider.distributions[0])
    assert version in SpecifierSet(provider.versions) & requirement_of(provider).specifier
    calls, _ = on_two_ranks(name, calls_by_two_layers, name)
    for path, positional, keywords in calls:
        real_signature(path).bind(*[None] * positional, **dict.fromkeys(keywords))
    assert {"dispatch", "combine", "destroy"} <= {path.rpartition(".")[2] for path, *_ in calls}


def real_signature(path):
    return inspect.signature(pkgutil.resolve_name(path))
