"""The kit for strategies: ours pass it, and it catches each planted defect."""

import json

import pytest

from moe_core.testing import check_strategy
from moe_core.testing.strategies.checks import CHECKS
from tests.kit.strategies import DEFECTS, Broadcast, listed
from tests.kit.test_plugins import python
from tests.support.ranks import STRATEGIES


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
def test_ours_pass(ranks, name, size):
    report = check_strategy(name, ranks=ranks(size))
    assert report.passed, report.describe()
    assert not [result for result in report.results if result.status == "refused"]


def test_a_strategy_for_the_first_release_passes(ranks):
    with listed(ranks(2)) as pool:
        report = check_strategy(Broadcast, ranks=pool)
    assert report.passed, report.describe()
    assert set(report.evidence.passed) == set(CHECKS) == {check for _, check, _ in DEFECTS}


@pytest.mark.parametrize(
    ("strategy", "check", "complaint"), DEFECTS, ids=[defect[0].__name__ for defect in DEFECTS]
)
def test_a_defect_is_caught_by_its_check(ranks, strategy, check, complaint):
    with listed(ranks(2)) as pool:
        report = check_strategy(strategy, ranks=pool, checks=[check])
        assert any(complaint in failure.detail for failure in report.failures), report.describe()
        again = check_strategy(strategy, ranks=pool, checks=[check], case=report.failures[0].case)
    assert not report.passed
    assert [failure.detail for failure in again.failures] == [report.failures[0].detail]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "pigeon"}, "unknown strategy 'pigeon'; known: SHARED_MEMORY, ALLTOALL"),
        ({"checks": ["tiles"]}, "unknown check 'tiles'; a strategy's are values"),
        ({"ranks": 1}, "ranks"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        check_strategy(**{"strategy": "ALLTOALL"} | options)


@pytest.mark.slow
def test_the_command_checks_a_strategy_that_is_not_installed(tmp_path):
    source = "from tests.kit.strategies import Broadcast\nclass Mine(Broadcast): pass\n"
    (tmp_path / "mine.py").write_text(source)
    (report,) = json.loads(python(tmp_path, "-m", "moe_core", "check", "mine:Mine", "--json"))
    assert (report["unit"], report["passed"], report["evidence"]["ranks"]) == ("Mine", True, 2)
