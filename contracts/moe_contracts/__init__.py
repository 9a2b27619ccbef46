"""Everything that the author of an execution unit imports."""

from .activations import (
    Activation,
    ActivationConstants,
    ActivationType,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)
from .adapters import MoEAdapters, MoELoraFactors
from .block import MoEBlockSpec, MoELinear
from .context import MoEBorrowedWeights, MoEEplbBinding, MoERunContext, MoEUnitSetup
from .eligibility import MoEEligibility, MoERejectReason
from .execution import (
    ANY_WEIGHT_FORMAT,
    MoEExecutionContractMixin,
    MoEInputRequirement,
    MoEProvider,
    MoESchedulerKind,
    MoEStaticCapability,
)
from .formats.base import CanonicalTensor, TensorSpec, UnquantizedFormat, WeightFormat
from .formats.block_int import BlockIntFormat
from .formats.fp4 import Mxfp4Format, Nvfp4Format
from .formats.fp8 import Fp8BlockFormat, Fp8ChannelFormat, Fp8TensorFormat, Mxfp8Format
from .formats.integer import Int4Format, Int8Format, IntFormat
from .formats.mixed import MixedFormat
from .problem import ActivationFormat, MoEDeployment, MoEEnvironment, MoEProblem
from .quant_method import MoEQuantMethod, PlainQuantMethod, projection_tensors
from .routing import RoutingSpec
from .unit import MoEImplBase
from .weight_owner import MoEWeightOwnerMixin, is_moe_weight_owner

__all__ = [
    "ANY_WEIGHT_FORMAT",
    "Activation",
    "ActivationConstants",
    "ActivationFormat",
    "ActivationType",
    "BlockIntFormat",
    "CanonicalTensor",
    "Fp8BlockFormat",
    "Fp8ChannelFormat",
    "Fp8TensorFormat",
    "Int4Format",
    "Int8Format",
    "IntFormat",
    "MixedFormat",
    "MoEAdapters",
    "MoEBlockSpec",
    "MoEBorrowedWeights",
    "MoEDeployment",
    "MoEEligibility",
    "MoEEnvironment",
    "MoEEplbBinding",
    "MoEExecutionContractMixin",
    "MoEImplBase",
    "MoEInputRequirement",
    "MoELinear",
    "MoELoraFactors",
    "MoEProblem",
    "MoEProvider",
    "MoEQuantMethod",
    "MoERejectReason",
    "MoERunContext",
    "MoESchedulerKind",
    "MoEStaticCapability",
    "MoEUnitSetup",
    "MoEWeightOwnerMixin",
    "Mxfp4Format",
    "Mxfp8Format",
    "Nvfp4Format",
    "PlainQuantMethod",
    "RoutingSpec",
    "SiTuActivation",
    "SimpleActivation",
    "SwigluActivation",
    "SwigluBiasActivation",
    "TensorSpec",
    "UnquantizedFormat",
    "WeightFormat",
    "is_moe_weight_owner",
    "projection_tensors",
]
