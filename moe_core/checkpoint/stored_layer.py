"""One MoE block of a checkpoint, checked against its config and ready to be read."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moe_core.dialects.encoding import squeezed
from moe_core.dialects.stored import StoredTensor

from .description import ModelDescription, describe_files
from .files import ModelFiles, ModelName
from .routed_experts import RoutedExperts, StoredModel

# The text model's layers, but not those of a vision tower or of a draft head.
LAYER_KEY = re.compile(r"(?:(?:model|language_model|backbone)\.)*(?:layers|blocks?)\.(\d+)\.(.+)")
_EXPERT_PREFIXES = (
    *("experts.", "input_linear.", "output_linear.", "mlp1_", "mlp2_"),
    *("moe.experts.", "moe.gate_proj", "moe.up_proj", "moe.gate_up_proj", "moe.down_proj"),
)


class Checkpoint:
    """A model's tensors, in files or in memory, sorted into MoE blocks."""

    def __init__(
        self, description: ModelDescription, tensors: Mapping[str, StoredTensor], where: str
    ) -> None:
        self.description, self.tensors, self.where = description, tensors, where
        self.model = StoredModel(tensors, description.scheme, where)
        # layer -> a tensor's name within the block -> its key
        self.block_keys: dict[int, dict[str, str]] = defaultdict(dict)
        family = description.family
        for key in tensors:
            if not (match := LAYER_KEY.fullmatch(key)):
                continue
            module, _, inner = match[2].partition(".")
            if module in family.block or module in family.beside_block:
                name = inner if module in family.block else match[2]
                if (name := family.adapt_name(description.config, name)) is None:
                    continue
                if (first := self.block_keys[int(match[1])].setdefault(name, key)) != key:
                    raise ValueError(f"{where} holds one tensor twice: {first} and {key}")

    @classmethod
    def open(cls, files: ModelFiles) -> "Checkpoint":
        return cls(describe_files(files), files.tensors(), files.origin)

    def expert_keys(self, layer_idx: int) -> dict[str, str]:
        keys = self.block_keys.get(layer_idx, {})
        return {name: key for name, key in keys.items() if name.startswith(_EXPERT_PREFIXES)}

    def default_dtype(self, layer_idx: int) -> torch.dtype:
        """The config's, or else the narrowest that this block has."""
        if self.description.dtype is not None:
            return self.description.dtype
        dtypes = {self.tensors[key].dtype for key in self.block_keys[layer_idx].values()}
        return next((d for d in (torch.bfloat16, torch.float16) if d in dtypes), torch.float32)


class StoredLayer:
    """`problem` and `routing_method` describe the routed experts as they are stored."""

    def __init__(
        self, checkpoint: Checkpoint, layer_idx: int, dtype: torch.dtype | None = None
    ) -> None:
        self.description = description = checkpoint.description
        self.config, self.family = description.config, description.family
        self.layer_idx = layer_idx = description.check_layer(layer_idx)
        self._checkpoint = checkpoint
        self._where = f"{checkpoint.where}, layer {layer_idx}"
        self._unread = dict(checkpoint.block_keys[layer_idx])
        problem = description.problem(layer_idx, dtype or checkpoint.default_dtype(layer_idx))
        self.routing_method = description.routing_method(layer_idx, self.tensor)

        names = [name for name in checkpoint.expert_keys(layer_idx) if name in self._unread]
        prefix = self._unread[names[0]].removesuffix(names[0]) if names else ""
        self.experts = RoutedExperts(
            checkpoint.model,
            {name: self._take(name) for name in names},
            problem,
            self.family.fused_layout,
            lambda module: [prefix + module, *description.aliases(layer_idx, module)],
            self._where,
        )
        self.problem = self.experts.problem

    def tensor(self, names: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A copy of the block's tensor that has one of these names."""
        name = next((name for name in names if name in self._unread), None)
        if name is None:
            raise ValueError(f"{self._where}: {names[0]} is missing")
        stored = self._take(name)
        is_same_kind = stored.dtype.is_floating_point == dtype.is_floating_point
        if squeezed(stored.shape) != squeezed(shape) or not is_same_kind:
            raise ValueError(
                f"{stored.origin} is {stored.dtype} {list(stored.shape)}, "
                f"but the config asks for {dtype} {list(shape)}"
            )
        return stored.read().to(dtype, copy=True).reshape(shape)

    def matrix(
        self, modules: Sequence[str], n: int, k: int, *, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The fp32 weight and bias of the block's linear layer that has one of these names."""
        for module in modules:
            names = [name for name in self._unread if name.rpartition(".")[0] == module]
            if not names:
                continue
            on_disk = self._unread[names[0]].rpartition(".")[0]
            stored = {name.rpartition(".")[2]: self._take(name) for name in names}
            aliases = [on_disk, *self.description.aliases(self.layer_idx, module)]
            rule = self.description.scheme.rule_for_stored(aliases, stored)
            matrix = rule.encoding.bind(stored, n, k)
            tensors = matrix.read()
            if bias and "bias" not in tensors:
                raise ValueError(f"{matrix.origin}: its module is missing bias")
            if not bias and "bias" in tensors and tensors["bias"].any():
                raise ValueError(f"{stored['bias'].origin} is unexpected: the config has no bias")
            weight = matrix.weight_format.dequantize(tensors)
            return weight, tensors["bias"].float() if bias else None
        raise ValueError(f"{self._where}: {modules[0]}.weight is missing")

    def router(self) -> tuple[Tensor, Tensor | None]:
        shape = (self.problem.num_experts, self.config.integer("hidden_size"))
        return self.matrix(self.family.router, *shape, bias=self.family.router_has_bias)

    def has_module(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._unread)

    def check_all_read(self) -> None:
        for name in list(self._unread):
            # A shared expert of width 0 is saved as empty tensors.
            if 0 not in (stored := self._take(name)).shape:
                raise ValueError(
                    f"{stored.origin} is unexpected: "
                    f"a {self.description.model_type} block has no use for it"
                )

    def _take(self, name: str) -> StoredTensor:
        key = self._unread.pop(name)
        return self.family.adapt_tensor(key, self._checkpoint.tensors[key])


def open_layer(
    model: ModelName, layer_idx: int, dtype: torch.dtype | None = None, gguf_file: str | None = None
) -> StoredLayer:
    """One layer's experts as they are stored, without building a layer from them."""
    return StoredLayer(Checkpoint.open(ModelFiles(model, gguf_file=gguf_file)), layer_idx, dtype)
