"""A unit is never handed something that it has not declared, however the contracts grow."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch

import moe_backends
from moe_contracts import (
    ActivationType,
    Int8Format,
    MoEDeployment,
    MoEEnvironment,
    MoEImplBase,
    MoEProblem,
    MoERejectReason,
    MoESchedulerKind,
    MoEStaticCapability,
    SimpleActivation,
)
from moe_core.resolution.eligibility import judge
from moe_core.resolution.resolve import find_units
from moe_core.testing.case import Case
from moe_core.testing.catalog import ACTIVATIONS
from tests.kit.sound import Steps, unlisted

# For each field, a value that a unit must declare, and the refusal if it has not.
REFUSED = {
    (MoEProblem, "dtype"): (torch.float16, MoERejectReason.DTYPE_UNSUPPORTED),
    (MoEProblem, "weight_format"): (Int8Format(), MoERejectReason.QUANT_UNSUPPORTED),
    (MoEProblem, "activation"): (SimpleActivation("relu"), MoERejectReason.ACTIVATION_UNSUPPORTED),
    (MoEProblem, "bias"): (True, MoERejectReason.BIAS_UNSUPPORTED),
    (MoEProblem, "borrowed_weights"): (True, MoERejectReason.OPTION_UNSUPPORTED),
    (MoEDeployment, "env"): (
        MoEEnvironment(device_type="cuda"),
        MoERejectReason.DEVICE_UNSUPPORTED,
    ),
    (MoEDeployment, "eplb_enabled"): (True, MoERejectReason.EPLB_UNSUPPORTED),
    (MoEDeployment, "tp_size"): (2, MoERejectReason.TOPOLOGY_UNSUPPORTED),
    (MoEDeployment, "external_comm_required"): (True, MoERejectReason.OPTION_UNSUPPORTED),
}
# A field belongs here only if a unit written before it existed would still be right.
SIZE = "a size, which every unit reads and can_implement may refuse"
NEEDS_NO_DECLARATION = {
    (MoEProblem, "num_experts"): SIZE,
    (MoEProblem, "top_k"): SIZE,
    (MoEProblem, "hidden_size"): SIZE,
    (MoEProblem, "intermediate_size"): SIZE,
    (MoEProblem, "activation_format"): "a permission: a unit may run weight-only instead",
    (MoEProblem, "apply_router_weight_on_input"): "the layer scales the rows",
    (MoEDeployment, "num_local_slots"): SIZE,
    (MoEDeployment, "local_intermediate_size"): SIZE,
    (MoEDeployment, "ep_size"): SIZE,
    (MoEDeployment, "max_num_tokens"): SIZE,
    (MoEDeployment, "use_dp"): "the layer exchanges the tokens, or gives a fused unit its own",
}


@unlisted
class DeclaresLittle(Steps, MoEImplBase):
    """Its `can_implement` accepts everything."""

    capabilities = MoEStaticCapability(device_types={"cpu"}, dtypes={torch.bfloat16})
    scheduler_kind = MoESchedulerKind.FUSED_COMM


def test_every_field_is_refused_when_undeclared_or_needs_no_declaration():
    present = {(kind, f.name) for kind in (MoEProblem, MoEDeployment) for f in fields(kind)}
    advice = "give the new field a capability and a refusal in resolution/eligibility.py"
    assert present == REFUSED.keys() ^ NEEDS_NO_DECLARATION.keys(), advice


@pytest.mark.parametrize(("kind", "name"), REFUSED)
def test_an_undeclared_value_is_refused(kind, name):
    asked = {
        MoEProblem: Case().problem,
        MoEDeployment: MoEDeployment(
            env=MoEEnvironment(), num_local_slots=5, local_intermediate_size=96
        ),
    }
    assert judge(DeclaresLittle, *asked.values())
    value, reason = REFUSED[kind, name]
    asked[kind] = replace(asked[kind], **{name: value})
    assert judge(DeclaresLittle, *asked.values()).reason is reason


def declared_activations(name):
    (unit,) = find_units(name)
    return {kind.value for kind in unit.capabilities.activations}


def test_the_cpu_unit_declares_the_activations_of_its_kernels():
    kernels = pytest.importorskip("moe_backends.cpu._kernels")
    assert declared_activations("CpuFusedMoE") == set(kernels.ActivationKind.__members__)


def test_the_triton_unit_declares_the_activations_of_its_kernels():
    source = Path(moe_backends.__file__).parent / "triton_fused/kernels/activations.py"
    branches = set(re.findall(r'KIND == "(\w+)"', source.read_text()))
    assert declared_activations("TritonFusedMoE") == branches | {"swiglu"}  # run as swiglu_bias


def test_the_kit_has_cases_for_every_activation():
    assert {activation.kind for activation in ACTIVATIONS.values()} == set(ActivationType)
