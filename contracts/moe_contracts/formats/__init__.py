"""The canonical weight formats."""

from .base import CanonicalTensor, TensorSpec, UnquantizedFormat, WeightFormat
from .fp4 import Mxfp4Format, Nvfp4Format
from .fp8 import Fp8BlockFormat, Fp8ChannelFormat, Fp8TensorFormat, Mxfp8Format
from .integer import Int4Format, Int8Format, IntFormat

__all__ = [
    "CanonicalTensor",
    "Fp8BlockFormat",
    "Fp8ChannelFormat",
    "Fp8TensorFormat",
    "Int4Format",
    "Int8Format",
    "IntFormat",
    "Mxfp4Format",
    "Mxfp8Format",
    "Nvfp4Format",
    "TensorSpec",
    "UnquantizedFormat",
    "WeightFormat",
]
