"""Which modules of a checkpoint are quantized, and how. Its config and its tensors must agree."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moe_contracts import ActivationFormat, Mxfp4Format

from .encoding import PLAIN, Encoding, is_quantized
from .floats import Mxfp4Blocks
from .settings import Settings
from .stored import StoredTensor

EVERY_MODULE = re.compile("")
ROUTED_EXPERTS = re.compile(r".*\.experts(\.|$)")


@dataclass(frozen=True, kw_only=True)
class Rule:
    encoding: Encoding
    activation_format: ActivationFormat | None = None
    targets: tuple[re.Pattern[str], ...] = (EVERY_MODULE,)
    # False where the config only names a class of modules, which experts may not have been.
    is_binding: bool = True


@dataclass(frozen=True, kw_only=True)
class QuantScheme:
    """A `quantization_config`. The first rule that targets a module holds for it.

    Methods take all aliases of a module, since a config may use its name in memory or on disk.
    """

    origin: str
    rules: tuple[Rule, ...] = ()
    excluded: tuple[re.Pattern[str], ...] = ()

    def rule_for(self, names: Sequence[str]) -> Rule | None:
        """What the config alone says about a module; None is unquantized."""
        if _matches(self.excluded, names):
            return None
        return next((rule for rule in self.rules if _matches(rule.targets, names)), None)

    def rule_for_stored(self, names: Sequence[str], stored: Mapping[str, StoredTensor]) -> Rule:
        """How to read a module that has these tensors."""
        if not is_quantized(stored):
            return Rule(encoding=PLAIN)
        origin = next(iter(stored.values())).origin
        if not self.rules:
            raise ValueError(f"{origin} is quantized, but {self.origin} names no quantization")
        if _matches(self.excluded, names):
            raise ValueError(f"{origin} is quantized, but {self.origin} excludes it")
        rule = self.rule_for(names)
        if rule is None:
            if len({rule.encoding for rule in self.rules}) > 1:
                raise ValueError(f"{origin} is quantized, but {self.origin} does not say how")
            rule = self.rules[0]
        has_blocks = not stored.keys().isdisjoint({"blocks", "weight.blocks"})
        if has_blocks and rule.encoding.weight_format == Mxfp4Format():
            return replace(rule, encoding=Mxfp4Blocks(weight_format=Mxfp4Format()))
        return rule


def name_pattern(entry: str) -> re.Pattern[str]:
    """Matches modules whose name has `entry` as whole dotted parts. A * stands for anything.

    >>> [bool(name_pattern("mlp.gate").match(name)) for name in ("0.mlp.gate", "0.mlp.gate_proj")]
    [True, False]
    """
    glob = ".*".join(re.escape(part) for part in re.split(r"\*+", entry.strip(".")))
    return re.compile(rf"(.*\.)?{glob}(\.|$)")


def regex_pattern(expression: str, settings: Settings) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise settings.error(f"{expression!r} is no regular expression: {error}") from None


def _matches(patterns: Sequence[re.Pattern[str]], names: Sequence[str]) -> bool:
    return any(pattern.match(name) for pattern in patterns for name in names)
