"""The base of the units whose weights follow a `Packing`."""

from abc import abstractmethod

from torch import Tensor

from moe_contracts import MoEDeployment, MoEEligibility, MoEImplBase, MoEProblem
from moe_contracts.unit import UNIT_REGISTRY

from .packing import PackedQuantMethod, Packing
from .provider_limits import Verdicts


class PackedUnit(MoEImplBase):
    """A subclass gives its weight layout, its kernel's requirements and `run_moe`."""

    quant_method: PackedQuantMethod

    @classmethod
    @abstractmethod
    def _packing(cls, problem: MoEProblem, deployment: MoEDeployment) -> Packing: ...

    @classmethod
    def _requirements(cls, problem: MoEProblem, deployment: MoEDeployment) -> Verdicts:
        """A verdict on each of the kernel's limits. The first refusal is the one reported."""
        return ()

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        activation_format = None
        for verdict in cls._requirements(problem, deployment):
            if not verdict:
                return verdict
            activation_format = verdict.activation_format or activation_format
        real = (problem.hidden_size, deployment.local_intermediate_size)
        padded = cls._packing(problem, deployment).sizes(problem, deployment)
        note = "" if padded == real else "pads experts of {} x {} to {} x {}".format(*real, *padded)
        return MoEEligibility.accept(note, activation_format=activation_format)

    def _get_quant_method(self) -> PackedQuantMethod:
        setup = self.setup
        return PackedQuantMethod(setup, self._packing(setup.problem, setup.deployment))

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, None


# Subclassing registered it, but `moe_backend` must not name it.
UNIT_REGISTRY.remove(PackedUnit)  # type: ignore[type-abstract]
