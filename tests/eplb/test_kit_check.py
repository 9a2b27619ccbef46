"""The kit's check finds per-expert state that stays behind."""

from types import SimpleNamespace

import pytest

from moe_contracts import MoEStaticCapability
from moe_core.resolution.discovery import reference_unit
from moe_core.testing import check_unit
from tests.support.layers import unit_class


@pytest.mark.parametrize("caches", [False, True])
def test_a_unit_that_keeps_a_tensor_outside_its_weights_fails(caches):
    def run_moe(self, ctx):
        if not caches or "bias" not in vars(self):
            self.bias = self.weights["w2.bias"].clone()
        view = SimpleNamespace(setup=self.setup, weights=self.weights | {"w2.bias": self.bias})
        return reference_unit().run_moe(view, ctx)

    capabilities = MoEStaticCapability(supports_eplb=True, supports_bias=True)
    unit = unit_class("CachesBias", family="TEST", capabilities=capabilities, run_moe=run_moe)
    report = check_unit(unit, checks=["eplb"], formats=["unquantized"], dtypes=["fp32"])
    assert report.passed != caches, report.describe()
    assert ("after move" in report.describe()) == caches
