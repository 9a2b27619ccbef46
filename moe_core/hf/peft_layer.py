"""PEFT's wrapper of a parameter, for packed experts. It keeps PEFT's own factors and their names.

Shapes: E experts, r an adapter's rank.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from moe_contracts import MoELoraFactors, UnquantizedFormat
from moe_core.comm.ranks import Ranks
from moe_core.dialects.experts import FUSED_PARAMETERS
from moe_core.layer.module import merge_adapter
from moe_core.store.adapters import Adapter

from .packed import PackedExperts


class ParamWrapper(lora.ParamWrapper):
    """PEFT goes by the name of this class. It nests one for each parameter; the outer runs all."""

    @property
    def experts(self) -> PackedExperts:
        return cast(PackedExperts, self.get_base_layer())

    @property
    def knows_inputs(self) -> bool:
        """Llama4's parameters are transposed and do not say so. Its lora_A is for the outputs."""
        return bool(self.experts.layout.transposed) == self.experts.is_transposed

    def unstack(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Views [E, r, ...] of PEFT's factors, which are [E * r, ...] and [..., r * E]."""
        count = self.experts.layer.problem.num_experts
        return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 1, 0)

    def get_param(self) -> Tensor:
        """It has only the shape, dtype and device, which is all that PEFT then reads."""
        if (names := FUSED_PARAMETERS.get(self.parameter_name)) is None:
            raise ValueError(f"LoRA can target packed experts' matrices, not {self.parameter_name}")
        if self.experts.is_tied:  # PEFT would wrap them in only one place
            raise ValueError("LoRA cannot target packed experts that are tied: use the plug-in")
        layer, problem = self.experts.layer, self.experts.layer.problem
        if "int_input_order" in problem.weight_format.of("w2").features:
            raise ValueError("LoRA cannot target act-order experts: loading renumbers their units")
        outputs, inputs = problem.projections(problem.intermediate_size)[names[0]]
        sides = (len(names) * outputs, inputs)[:: -1 if self.experts.layout.transposed else 1]
        blank = torch.zeros((), dtype=layer.dtype, device=layer.device)
        return blank.expand(problem.num_experts, *sides)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names, ids = kwargs.pop("adapter_names", None), None
        known = sorted({name for wrapper in self._nested() for name in wrapper.lora_A})
        mapping = self.experts.layer.model_config.mapping
        if mapping.dp_size > 1 and len(known) > 1:  # a rank computes for the others' tokens too
            chosen = self.active_adapters if names is None else known
            Ranks(mapping, x.device).gather("choosing adapters", same={"the adapters": chosen})
        if names is None:
            adapters = [self._adapter(None)]
        else:
            if any(wrapper.merged for wrapper in self._nested()):
                raise ValueError("adapter_names cannot be used while an adapter is merged")
            if not names or len(x) % len(names):
                raise ValueError(f"{len(names)} adapter_names do not go with {len(x)} tokens")
            used = [name for name in known if name in names or mapping.dp_size > 1]
            adapters = [self._adapter(name) for name in used]
            indices = [used.index(name) if name in used else -1 for name in names]
            ids = torch.tensor(indices, device=x.device).repeat_interleave(len(x) // len(names))
        if any(adapters):
            kwargs |= {"adapters": adapters, "adapter_ids": ids}
        y: Tensor = self.experts(x, *args, **kwargs)
        return y

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """It is always safe: weights that would not be finite are refused."""
        names = [n for n in check_adapters_to_merge(self, adapter_names) if n in self.lora_A]
        if not names:
            return
        if (name := self._quantized_format()) is not None:
            if self.experts.layer.model_config.mapping.moe_tp_size > 1:
                raise ValueError(f"{name} experts cannot be merged into under moe_tp_size above 1")
            warnings.warn(
                f"merging into {name} experts rounds the sum to {name}, which can lose much of a "
                "small update, and cannot be undone. Merge into the unquantized model instead",
                stacklevel=2,
            )
        merge_adapter(self.experts.layer, self._factors(names))
        self.merged_adapters += names

    def unmerge(self) -> None:
        if not self.merged:
            return
        if (name := self._quantized_format()) is not None:
            raise ValueError(f"a merge into {name} experts cannot be undone: load the model again")
        merged = self._factors([name for name in self.merged_adapters if name in self.lora_A])
        undone = {name: MoELoraFactors(f.a, f.b, -f.scale) for name, f in merged.items()}
        merge_adapter(self.experts.layer, undone)
        self.merged_adapters = []

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """Without the packed weights: to save an adapter, PEFT would have them all copied."""
        destination = {} if destination is None else destination
        children = {f"{name}.": child for name, child in self.named_children()}
        if children["base_layer."] is (experts := self.experts):
            del children["base_layer."]
            inner = {
                n: child for n, child in experts.named_children() if child is not experts.layer
            }
            children |= {f"base_layer.{name}.": child for name, child in inner.items()}
        for name, child in children.items():
            child.state_dict(destination=destination, prefix=prefix + name, keep_vars=keep_vars)
        return destination

    def _quantized_format(self) -> str | None:
        own = self.experts.layer.problem.weight_format.of(FUSED_PARAMETERS[self.parameter_name][0])
        return None if own == UnquantizedFormat() else own.name

    def _nested(self) -> Iterator["ParamWrapper"]:
        yield self
        if isinstance(self.base_layer, ParamWrapper):
            yield from self.base_layer._nested()

    def _adapter(self, name: str | None) -> Adapter:
        """That of `name`, or the sum of the active ones."""
        adapter: dict[str, MoELoraFactors] = {}
        for wrapper in self._nested():
            if wrapper.disable_adapters:
                wrapper.unmerge()
            elif not wrapper.merged:
                names = wrapper.active_adapters if name is None else [name]
                adapter |= wrapper._factors([name for name in names if name in wrapper.lora_A])
        return adapter

    def _factors(self, names: Sequence[str]) -> Adapter:
        if not names:
            return {}
        (a, b), scale = self._sides(names[0]), float(self.scaling[names[0]])
        if len(names) > 1:  # side by side, they are one adapter of a higher rank
            sides = [(*self._sides(name), self.scaling[name]) for name in names]
            a = torch.cat([a * scaling for a, _, scaling in sides], dim=1)
            b, scale = torch.cat([b for _, b, _ in sides], dim=1), 1.0
        if self.parameter_name != "gate_up_proj":
            return {FUSED_PARAMETERS[self.parameter_name][0]: MoELoraFactors(a, b, scale)}
        gate, up = (
            (b[..., 0::2], b[..., 1::2]) if self.experts.layout.interleaved else b.chunk(2, 2)
        )
        return {"w1": MoELoraFactors(a, gate, scale), "w3": MoELoraFactors(a, up, scale)}

    def _sides(self, name: str) -> tuple[Tensor, Tensor]:
        """Views [E, r, inputs] and [E, r, outputs]."""
        a, b = self.unstack(*(cast(Any, side[name]).weight for side in (self.lora_A, self.lora_B)))
        return (a, b) if self.knows_inputs else (b, a)
