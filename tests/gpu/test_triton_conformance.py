import pytest

from moe_core.testing.suite import UnitConformance

pytestmark = pytest.mark.kernels


class TestTriton(UnitConformance):
    unit = "TritonFusedMoE"

    @pytest.fixture(autouse=True)
    def _on(self, device):
        self.options = {"device": device}
