"""Strategies from other packages, on ranks that have them installed."""

import sys

import pytest
import torch.distributed as dist

from moe_core import MoEResolutionError
from moe_core.testing.ranks import RankPool
from tests.support.layers import assert_close, build, random_weights, routed_loop
from tests.support.ranks import mapping, own_tokens

# Each but the last would be AUTO's first choice, were it whole.
PLUGINS = {
    "unfinished": "auto_priority = 99\nimport its_kernels",
    "commaless": "auto_priority = 99; providers = MoEProvider(module='torch', install='')",
    "dependent": "auto_priority = 99; providers = (MoEProvider(module='absent', install='buy'),)",
    "gpu": "auto_priority = 99; device_types = {'cuda'}",
    "erring": "auto_priority = 99; can_implement = classmethod(lambda *_: 1 / 0)",
    "lopsided": "auto_priority = 99\n    def __init__(self, setup): 1 / (setup.mapping.rank - 1)",
    "modest": "def __init__(self, setup): self.setup = setup",
}
HEADER = "from moe_contracts import MoEProvider\nfrom tests.kit.strategies import Broadcast\n"


def choose(folder):
    sys.path.append(folder)
    x, logits = own_tokens([2, 3])
    outcomes = {}
    for name in (None, *PLUGINS):
        try:
            moe = build(config={"mapping": mapping()}, communication_method=name)
        except MoEResolutionError as error:
            outcomes[name] = str(error)
        else:
            assert_close(moe(x, logits), routed_loop(random_weights(), x, logits))
            outcomes[name] = moe.resolution.communication
    dist.barrier()
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    for name, body in PLUGINS.items():
        (folder / f"{name}_comm.py").write_text(f"{HEADER}class {name}(Broadcast):\n    {body}\n")
        (info := folder / f"{name}_comm-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}_comm\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[moe_core.strategies]\n{name} = {name}_comm\n")
    with RankPool(2) as pool:
        first, second = pool.run(choose, str(folder))
    assert first == second
    return first


def test_a_plugin_runs_by_name_and_leaves_auto_alone(outcomes):
    assert (outcomes["modest"].strategy, outcomes[None].strategy) == ("MODEST", "SHARED_MEMORY")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unfinished", "No module named 'its_kernels'"),
        ("commaless", "providers must be a tuple"),
        ("dependent", "buy"),
        ("gpu", "cuda"),
        ("erring", "ZeroDivisionError"),
        ("lopsided", "building it raised ZeroDivisionError"),
    ],
)
def test_a_faulty_plugin_is_refused_with_its_cause(outcomes, name, cause):
    refusals = {refusal.name.lower(): refusal.detail for refusal in outcomes[None].rejected}
    assert cause in refusals[name]
    assert cause in outcomes[name]
