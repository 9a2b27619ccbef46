"""The routed experts of one layer, from any layout of names to canonical tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_contracts import (
    Fp8BlockFormat,
    IntFormat,
    MixedFormat,
    MoEProblem,
    UnquantizedFormat,
    WeightFormat,
)
from moe_core.config.schema import errors_about

from .conform import common_format, conform, take_rows
from .encoding import PLAIN, Encoding, StoredMatrix, squeezed
from .stored import StoredTensor

_FUSED = "w1+w3"
_PROJECTIONS = {
    **dict.fromkeys(("gate_up_proj", "input_linear", "mlp1"), _FUSED),
    **dict.fromkeys(("gate_proj", "w1"), "w1"),
    **dict.fromkeys(("up_proj", "w3"), "w3"),
    **dict.fromkeys(("down_proj", "w2", "output_linear", "mlp2"), "w2"),
    "fc1": _FUSED,
    "fc2": "w2",
}
MODULE_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# The projections in each of transformers' stacked parameters.
FUSED_PARAMETERS = {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)}
# The expert's id comes before the projection or after it. A stack of all experts has none.
EXPERT_KEY = re.compile(
    r"(?P<module>(?:moe\.)?(?:experts\.)?(?:(?P<before>\d+)\.)?"
    rf"(?!fc\d_)(?P<projection>{'|'.join(_PROJECTIONS)})"
    r"(?:\.(?:experts\.)?(?P<after>\d+))?)(?:[._](?P<suffix>.+))?"
)
# compressed-tensors names these after the parameter that it packs, which need not be "weight".
_PACKED_SUFFIXES = ("packed", "scale", "zero_point", "global_scale", "shape", "g_idx")

# (an [N, K] matrix, a format, the projection's name) -> its canonical tensors
Quantize = Callable[[Tensor, WeightFormat, str], dict[str, Tensor]]
# (a module's name, its tensors by suffix) -> how to read them
EncodingOf = Callable[[str, Mapping[str, StoredTensor]], Encoding]


def module_names(problem: MoEProblem) -> dict[str, str]:
    """transformers' name for each projection. Without a gate, w1 is the up projection."""
    return MODULE_NAMES if problem.activation.is_gated else {"w1": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True, kw_only=True)
class FusedLayout:
    """The layout of `gate_up_proj` and `down_proj`, where they are bare parameters."""

    # True is [E, inputs, outputs]. None allows both: at most one of the two can be square.
    transposed: bool | None = False
    interleaved: bool = False  # gate in the even outputs, up in the odd ones


@dataclass(frozen=True, eq=False)
class _Projection:
    """A stored matrix, or the half of its rows that are gate's or up's."""

    matrix: StoredMatrix
    rows: slice | None = None

    @property
    def weight_format(self) -> WeightFormat:
        stored = self.matrix.weight_format
        if self.rows is None or not isinstance(stored, Fp8BlockFormat):
            return stored
        # Blocks were laid over the fused matrix, so a half needs a grid that fits both.
        height, width = stored.block
        if self.rows.step == 2:
            return Fp8BlockFormat(block=(height // math.gcd(height, 2), width))
        return Fp8BlockFormat(block=(math.gcd(height, self.matrix.n // 2), width))

    def cut(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """This projection's share of the matrix's canonical tensors."""
        stored, own = self.matrix.weight_format, self.weight_format
        if self.rows is None:
            return tensors
        if not (isinstance(stored, Fp8BlockFormat) and isinstance(own, Fp8BlockFormat)):
            return take_rows(tensors, stored, self.rows)
        by_row = Fp8BlockFormat(block=(1, stored.block[1]))
        tensors = conform(tensors, stored, by_row, self.matrix.n, self.matrix.k)
        half = take_rows(tensors, by_row, self.rows)
        return half | {"weight_scale_inv": half["weight_scale_inv"][:: own.block[0]]}


class StoredExperts:
    """Checks every name, shape and dtype when it is built, and reads one expert at a time.

    `problem` gives the sizes; its weight format plays no part. `where` names the layer in errors.
    """

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        problem: MoEProblem,
        layout: FusedLayout,
        encoding_of: EncodingOf,
        where: str,
    ) -> None:
        self._problem, self._layout, self._encoding_of = problem, layout, encoding_of
        self._where = where
        self._sizes = problem.projections(problem.intermediate_size)
        modules = self._group(tensors)
        if layout.transposed is None:
            try:
                self._experts = self._bind(modules, transposed=False)
            except ValueError as error:
                try:
                    self._experts = self._bind(modules, transposed=True)
                except ValueError:
                    raise error from None
        else:
            self._experts = self._bind(modules, layout.transposed)
        self.formats = {p.weight_format for parts in self._experts.values() for p in parts.values()}

    def read(
        self, expert: int, weight_format: WeightFormat, quantize: Quantize | None = None
    ) -> dict[str, Tensor]:
        """One expert under keys such as "w1.weight".

        That is exact if `weight_format` can hold the stored one. Otherwise it takes `quantize`.
        """
        parts = self._parts(expert)
        decoded = {matrix: matrix.read() for matrix in {part.matrix for part in parts.values()}}
        projections = {
            name: self._convert(
                name, part, part.cut(decoded[part.matrix]), weight_format.of(name), quantize
            )
            for name, part in parts.items()
        }
        # Reordering the inputs of w2 is the same as reordering the outputs that feed it.
        if (order := projections["w2"].pop("input_order", None)) is not None:
            for name in projections.keys() - {"w2"}:
                projections[name] = take_rows(projections[name], weight_format.of(name), order)
            if "pre_quant_scale" in projections["w2"]:
                projections["w2"]["pre_quant_scale"] = projections["w2"]["pre_quant_scale"][order]
        return {f"{name}.{s}": t for name, found in projections.items() for s, t in found.items()}

    def _convert(
        self,
        name: str,
        part: _Projection,
        tensors: dict[str, Tensor],
        target: WeightFormat,
        quantize: Quantize | None,
    ) -> dict[str, Tensor]:
        source, bias = part.weight_format, tensors.get("bias")
        tensors = {suffix: tensor for suffix, tensor in tensors.items() if suffix != "bias"}
        with errors_about(part.matrix.origin):
            if type(source) is type(target):
                tensors = conform(tensors, source, target, *self._sizes[name])
            elif quantize is None:
                raise ValueError(f"it is {source.name}, where {target.name} is needed")
            else:
                is_plain = isinstance(source, UnquantizedFormat)  # then it needs no fp32 copy
                weight = tensors["weight"] if is_plain else source.dequantize(tensors)
                tensors = quantize(weight, target, name)
        return tensors | {"bias": bias} if bias is not None and self._problem.bias else tensors

    @property
    def weight_format(self) -> WeightFormat | None:
        """The format that holds all experts exactly, if need be with one for each projection."""
        if (common := common_format(self.formats)) is not None:
            return common
        w1, w3, w2 = (
            common_format(
                {parts.get(name, parts["w1"]).weight_format for parts in self._experts.values()}
            )
            for name in ("w1", "w3", "w2")
        )
        if w1 is None or w3 is None or w2 is None:
            return None
        # w2's order moves rows of the others, which blocks of rows do not allow.
        reorders = isinstance(w2, IntFormat) and w2.has_input_order
        if reorders and any(isinstance(first, Fp8BlockFormat) for first in (w1, w3)):
            return None
        return MixedFormat(w1=w1, w3=w3, w2=w2)

    def _group(self, tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            match = EXPERT_KEY.fullmatch(key)
            if match is None or (match["suffix"] or "") in modules[match["module"]]:
                raise ValueError(f"{tensor.origin} is unexpected: no expert has a use for it")
            modules[match["module"]][match["suffix"] or ""] = tensor
        return {module: _with_usual_suffixes(module, stored) for module, stored in modules.items()}

    def _bind(
        self, modules: Mapping[str, Mapping[str, StoredTensor]], transposed: bool
    ) -> dict[int, dict[str, _Projection]]:
        count = self._problem.num_experts
        experts: dict[int, dict[str, _Projection]] = defaultdict(dict)
        for module, stored in modules.items():
            origin = next(iter(stored.values())).origin
            name, expert_id = self._parse(module, origin)
            encoding = self._encoding_of(module, stored)
            for expert in range(count) if expert_id is None else (expert_id,):
                own = stored if expert_id is not None else _select(stored, expert, count)
                if transposed and "" in own:
                    own = {suffix: _transpose(tensor) for suffix, tensor in own.items()}
                if name == _FUSED:
                    found = self._bind_fused(module, encoding, own)
                else:
                    found = {name: _Projection(encoding.bind(own, *self._sizes[name]))}
                if twice := found.keys() & experts[expert].keys():
                    raise ValueError(f"{origin} gives {min(twice)} of expert {expert} once more")
                experts[expert] |= found
        return experts

    def _parse(self, module: str, origin: str) -> tuple[str, int | None]:
        match = EXPERT_KEY.fullmatch(module)
        if match is None:
            raise ValueError(f"{origin} is unexpected: no expert has a use for it")
        name, digits = _PROJECTIONS[match["projection"]], match["before"] or match["after"]
        if not self._problem.activation.is_gated:
            if match["projection"] not in ("up_proj", "w1") and name != "w2":
                raise ValueError(f"{origin} is unexpected: these experts have no gate")
            name = "w1" if name == "w3" else name
        if digits and int(digits) >= self._problem.num_experts:
            raise ValueError(
                f"{origin} is unexpected: there are {self._problem.num_experts} experts"
            )
        return name, int(digits) if digits else None

    def _bind_fused(
        self, module: str, encoding: Encoding, stored: Mapping[str, StoredTensor]
    ) -> dict[str, _Projection]:
        """Gate and up were quantized as one matrix, or apart and then joined."""
        (n, k), origin = self._sizes["w1"], next(iter(stored.values())).origin
        is_parameter = not stored.keys().isdisjoint({"", "blocks", "weight.blocks"})
        if self._layout.interleaved:
            if not is_parameter:
                raise ValueError(f"{origin}: nothing says whether gate and up still alternate")
            whole = encoding.bind(stored, 2 * n, k)
            return {
                "w1": _Projection(whole, slice(0, None, 2)),
                "w3": _Projection(whole, slice(1, None, 2)),
            }
        try:
            whole = encoding.bind(stored, 2 * n, k)
        except ValueError:
            if (halves := _bind_halves(encoding, stored, n, k)) is None:
                raise
            return halves
        as_one = {"w1": _Projection(whole, slice(n)), "w3": _Projection(whole, slice(n, None))}
        if as_one["w1"].weight_format == whole.weight_format:
            return as_one
        halves = _bind_halves(encoding, stored, n, k)
        if halves is None or whole.tensors["scale"].shape[0] == 1:
            return as_one
        # Only compressed-tensors' expert packer writes this name; it quantizes the halves apart.
        if module.endswith("experts.gate_up_proj") and not is_parameter:
            return halves
        raise ValueError(
            f"{origin}: a width of {n} ends inside a scale block, and the number of scales fits "
            "both one grid over gate and up and a grid for each. Save the experts one by one"
        )

    def check_complete(self) -> None:
        for expert in range(self._problem.num_experts):
            self._parts(expert)

    def _parts(self, expert: int) -> dict[str, _Projection]:
        parts = self._experts.get(expert, {})
        if missing := sorted(self._sizes.keys() - parts.keys()):
            raise ValueError(
                f"{self._where}: expert {expert} of {self._problem.num_experts} is missing "
                + ", ".join(f"{expert}.{name}.weight ({MODULE_NAMES[name]})" for name in missing)
            )
        for part in parts.values():
            bias = part.matrix.tensors.get("bias")
            if bias is None and self._problem.bias:
                raise ValueError(f"{part.matrix.origin}: its module is missing bias")
            # GPTQ writers store a bias of zeros for a module that has none.
            is_surplus = bias is not None and not self._problem.bias
            if bias and is_surplus and (part.matrix.encoding == PLAIN or bias.read().any()):
                raise ValueError(f"{bias.origin} is unexpected: these experts have no bias")
        return parts


def _with_usual_suffixes(module: str, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    renames = {}
    if "packed" in stored:
        renames = {suffix: f"weight_{suffix}" for suffix in _PACKED_SUFFIXES}
    elif module in ("experts.fc1", "experts.fc2"):  # Aria's lie as bare parameters do
        renames = {"weight": ""}
    # If both names are there, both stay, and the encoding reports the one that it has no use for.
    renames = {old: new for old, new in renames.items() if new not in stored}
    return {renames.get(suffix, suffix): tensor for suffix, tensor in stored.items()}


def _select(stored: Mapping[str, StoredTensor], expert: int, count: int) -> dict[str, StoredTensor]:
    """One expert of stacked tensors. A single number serves all experts."""
    own = {}
    for suffix, tensor in stored.items():
        if tensor.shape[:1] == (count,):
            own[suffix] = tensor.select(expert)
        elif not squeezed(tensor.shape):
            own[suffix] = tensor
        else:
            raise ValueError(
                f"{tensor.origin} has shape {list(tensor.shape)}, but there are {count} experts"
            )
    return own


def _transpose(tensor: StoredTensor) -> StoredTensor:
    return tensor.view(tensor.shape[::-1], torch.t) if len(tensor.shape) == 2 else tensor


def _bind_halves(
    encoding: Encoding, stored: Mapping[str, StoredTensor], n: int, k: int
) -> dict[str, _Projection] | None:
    """Cut each tensor in two along its first axis; None if they do not come out right."""

    def half(tensor: StoredTensor, index: int) -> StoredTensor:
        if not squeezed(tensor.shape):
            return tensor
        return tensor.view((tensor.shape[0] // 2, *tensor.shape[1:]), lambda t: t.chunk(2)[index])

    if any(tensor.shape[0] % 2 for tensor in stored.values() if squeezed(tensor.shape)):
        return None
    try:
        return {
            name: _Projection(encoding.bind({s: half(t, index) for s, t in stored.items()}, n, k))
            for index, name in enumerate(("w1", "w3"))
        }
    except ValueError:
        return None
