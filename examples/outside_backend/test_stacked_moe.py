from moe_core.testing.suite import UnitConformance


class TestStackedMoE(UnitConformance):
    unit = "StackedMoE"
