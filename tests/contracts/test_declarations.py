"""A unit's author hears of a slip where it is made."""

import pytest

from moe_contracts import (
    MoEImplBase,
    MoEInputRequirement,
    MoEProvider,
    MoEStaticCapability,
    PlainQuantMethod,
)
from moe_core.testing import check_unit
from tests.kit.sound import Steps


def unit(**attributes):
    return type("Slip", (Steps, MoEImplBase), {"__qualname__": "<locals>.Slip", **attributes})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MoEStaticCapability(activations={"swiglu"}), "'swiglu', not a ActivationType"),
        (lambda: MoEStaticCapability(dtypes={"bfloat16"}), "'bfloat16', not a dtype"),
        (lambda: MoEStaticCapability(weight_formats="int4"), "weight_formats must be a set"),
        (lambda: MoEStaticCapability(activations=None), "activations must be a set"),
        (lambda: MoEStaticCapability(supports_bias="no"), "True or False"),
        (lambda: MoEInputRequirement(fixed_top_k=8), "True or False"),
        (lambda: MoEInputRequirement(max_num_tokens=0), "a positive int"),
        (lambda: MoEProvider(module="a", distributions="a", install=""), "a tuple of names"),
        (lambda: unit(scheduler_kind="fused_comm"), "must be a MoESchedulerKind"),
        (lambda: unit(providers=("triton",)), "'triton', not a MoEProvider"),
        (lambda: unit(forward=print), "may not define forward"),
        (lambda: unit(create_weights=print), "may not define create_weights"),
    ],
)
def test_a_malformed_declaration_is_an_error(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


class BareShapes(PlainQuantMethod):
    def layout(self):
        return {key: spec.shape for key, spec in super().layout().items()}


@pytest.mark.parametrize(
    ("get_quant_method", "message"),
    [
        (lambda self: PlainQuantMethod, "not an instance of MoEQuantMethod"),
        (lambda self: BareShapes(self.setup), "w1.weight is (32, 32), not a TensorSpec"),
    ],
)
def test_a_malformed_quant_method_is_named(get_quant_method, message):
    report = check_unit(unit(_get_quant_method=get_quant_method), checks=["construction"])
    assert message in report.failures[0].detail
