"""Which modules of a checkpoint are quantized, and how. Its config and its tensors must agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moe_contracts import ActivationFormat, MoEProblem, Mxfp4Format

from .encoding import PLAIN, Encoding, is_quantized
from .floats import Mxfp4Blocks
from .ggml import GgmlBlocks
from .module_names import EVERY_MODULE, NO_MODULE, ModuleNames
from .stored import StoredTensor


@dataclass(frozen=True, kw_only=True)
class Rule:
    encoding: Encoding
    activation_format: ActivationFormat | None = None
    targets: ModuleNames = EVERY_MODULE
    skipped: ModuleNames = NO_MODULE  # these are left to later rules

    def holds_for(self, names: Sequence[str]) -> bool:
        return self.targets.matches(names) and not self.skipped.matches(names)


@dataclass(frozen=True, kw_only=True)
class QuantScheme:
    """A `quantization_config`. The first rule that targets a module holds for it.

    Methods take all aliases of a module, since a config may use its name in memory or on disk.
    """

    origin: str
    rules: tuple[Rule, ...] = ()
    excluded: ModuleNames = NO_MODULE

    def rule_for(self, names: Sequence[str]) -> Rule | None:
        """What the config alone says about a module; None is unquantized."""
        if self.excluded.matches(names):
            return None
        return self._first_rule(names)

    def applied_to(self, problem: MoEProblem, names: Sequence[str]) -> MoEProblem:
        """`problem` in the formats that the config alone gives the module of these names."""
        if (rule := self.rule_for(names)) is None:
            return problem
        weights, activations = rule.encoding.weight_format, rule.activation_format
        return replace(problem, weight_format=weights, activation_format=activations)

    def rule_for_stored(self, names: Sequence[str], stored: Mapping[str, StoredTensor]) -> Rule:
        """How to read a module that has these tensors."""
        if not is_quantized(stored):
            return Rule(encoding=PLAIN)
        if "weight" in stored and (ggml_type := stored["weight"].ggml_type):
            return Rule(encoding=GgmlBlocks.of(ggml_type))
        origin = next(iter(stored.values())).origin
        if not self.rules:
            raise ValueError(f"{origin} is quantized, but {self.origin} names no quantization")
        if self.excluded.matches(names):
            raise ValueError(f"{origin} is quantized, but {self.origin} excludes it")
        rule = self._first_rule(names)
        if rule is None:
            if len({rule.encoding for rule in self.rules}) > 1:
                raise ValueError(f"{origin} is quantized, but {self.origin} does not say how")
            rule = self.rules[0]
        has_blocks = not stored.keys().isdisjoint({"blocks", "weight.blocks"})
        if has_blocks and rule.encoding.weight_format == Mxfp4Format():
            return replace(rule, encoding=Mxfp4Blocks(weight_format=Mxfp4Format()))
        return rule

    def _first_rule(self, names: Sequence[str]) -> Rule | None:
        return next((rule for rule in self.rules if rule.holds_for(names)), None)
