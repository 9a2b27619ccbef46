"""What resolution decided, and why."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from moe_contracts import ActivationFormat, MoEDeployment, MoEImplBase, MoEProblem, MoERejectReason


@dataclass(frozen=True, kw_only=True)
class MoERejection:
    name: str
    reason: MoERejectReason
    detail: str

    def describe(self) -> str:
        return f"{self.name} refused ({self.reason.value}): {self.detail}"

    def to_dict(self) -> dict[str, str]:
        return {"name": self.name, "reason": self.reason.value, "detail": self.detail}


@dataclass(frozen=True, kw_only=True)
class CommunicationReport:
    strategy: str
    detail: str
    rejected: tuple[MoERejection, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MoEResolutionReport:
    problem: MoEProblem
    deployment: MoEDeployment
    requested: str
    unit_class: type[MoEImplBase] | None
    selected_by: Literal["auto", "tuned", "pinned", "degraded", "failed"]
    eligible: tuple[str, ...]
    rejected: tuple[MoERejection, ...]
    activation_format: ActivationFormat | None = None  # None: activations are not quantized
    notes: tuple[str, ...] = ()
    tuning: tuple[tuple[int, str], ...] = ()
    communication: CommunicationReport | None = None

    @property
    def winner(self) -> str | None:
        return None if self.unit_class is None else self.unit_class.__name__

    def describe(self) -> str:
        problem, env = self.problem, self.deployment.env
        device = env.device_type + (f" sm_{env.sm}" if env.sm else "")
        lines = [
            f"{self.winner or 'No unit'} ({self.selected_by}; requested {self.requested}) for "
            f"E={problem.num_experts} K={problem.top_k} H={problem.hidden_size} "
            f"I={problem.intermediate_size} {_plain(problem.dtype)} "
            f"{problem.weight_format.name} on {device}"
        ]
        if self.activation_format:
            lines.append(f"activations are quantized to {self.activation_format}")
        elif self.winner and (
            problem.activation_format or problem.weight_format.name != "unquantized"
        ):
            lines.append(f"runs weight-only: activations stay {_plain(problem.dtype)}")
        lines += self.notes
        if others := [name for name in self.eligible if name != self.winner]:
            lines.append(f"also eligible: {', '.join(others)}")
        lines += [rejection.describe() for rejection in self.rejected]
        if (comm := self.communication) is not None:
            lines.append(f"communication: {comm.strategy} ({comm.detail})")
            lines += [rejection.describe() for rejection in comm.rejected]
        return "\n  ".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        comm = self.communication
        return {
            "winner": self.winner,
            "selected_by": self.selected_by,
            "requested": self.requested,
            "activation_format": self.activation_format,
            "notes": list(self.notes),
            "tuning": _plain(self.tuning),
            "eligible": list(self.eligible),
            "rejected": [rejection.to_dict() for rejection in self.rejected],
            "communication": comm
            and {
                "strategy": comm.strategy,
                "detail": comm.detail,
                "rejected": [rejection.to_dict() for rejection in comm.rejected],
            },
            "problem": plain_fields(self.problem),
            "deployment": plain_fields(self.deployment)
            | {"env": plain_fields(self.deployment.env)},
        }


class MoEResolutionError(ValueError, RuntimeError):
    """Nothing that was asked for can run the layer. `report` has each refusal."""

    def __init__(self, message: str, report: MoEResolutionReport | None = None) -> None:
        super().__init__(message)
        self.report = report


def plain_fields(record: Any) -> dict[str, Any]:
    return {field.name: _plain(getattr(record, field.name)) for field in fields(record)}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value).removeprefix("torch.")


def plugin_rejections(errors: dict[str, str]) -> list[MoERejection]:
    reason = MoERejectReason.PLUGIN_BROKEN
    return [MoERejection(name=name, reason=reason, detail=error) for name, error in errors.items()]
