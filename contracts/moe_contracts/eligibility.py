"""The answer of `can_implement`."""

from dataclasses import dataclass
from enum import Enum

from .problem import ActivationFormat


class MoERejectReason(Enum):
    DEVICE_UNSUPPORTED = "device_unsupported"
    SM_UNSUPPORTED = "sm_unsupported"
    DEP_MISSING = "dep_missing"
    DTYPE_UNSUPPORTED = "dtype_unsupported"
    QUANT_UNSUPPORTED = "quant_unsupported"
    ACTIVATION_UNSUPPORTED = "activation_unsupported"
    BIAS_UNSUPPORTED = "bias_unsupported"
    SHAPE_UNALIGNED = "shape_unaligned"
    SHAPE_UNSUPPORTED = "shape_unsupported"
    TOPOLOGY_UNSUPPORTED = "topology_unsupported"
    EPLB_UNSUPPORTED = "eplb_unsupported"
    OPTION_UNSUPPORTED = "option_unsupported"
    BY_NAME_ONLY = "by_name_only"
    PLUGIN_BROKEN = "plugin_broken"
    PROBE_FAILED = "probe_failed"


@dataclass(frozen=True, kw_only=True)
class MoEEligibility:
    """Make one with `accept` or `refuse`."""

    reason: MoERejectReason | None = None
    detail: str = ""
    by_name_only: bool = False
    activation_format: ActivationFormat | None = None

    def __post_init__(self) -> None:
        if self.reason is not None and not (
            isinstance(self.reason, MoERejectReason) and self.detail
        ):
            raise ValueError("a refusal needs a MoERejectReason and a sentence")

    @property
    def eligible(self) -> bool:
        return self.reason is None

    def __bool__(self) -> bool:
        return self.eligible

    @classmethod
    def accept(
        cls,
        note: str = "",
        *,
        by_name_only: bool = False,
        activation_format: ActivationFormat | None = None,
    ) -> "MoEEligibility":
        """`note` goes into the report, and `by_name_only` keeps AUTO away in this case.

        A unit that will quantize activations says so, by repeating `problem.activation_format`.
        """
        return cls(detail=note, by_name_only=by_name_only, activation_format=activation_format)

    @classmethod
    def refuse(cls, reason: MoERejectReason, detail: str) -> "MoEEligibility":
        return cls(reason=reason, detail=detail)
