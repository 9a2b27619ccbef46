"""Everything in a checkpoint but its routed experts, as transformers expects to find it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from moe_contracts import WeightFormat
from moe_contracts.block import PackedMatrix
from moe_core.checkpoint.stored_layer import LAYER_KEY, Checkpoint
from moe_core.config.schema import errors_about
from moe_core.dense.packed_weight import packed_weight
from moe_core.dialects.encoding import is_quantized
from moe_core.dialects.stored import StoredTensor

Pack = Callable[[Mapping[str, Tensor], tuple[int, int], WeightFormat], PackedMatrix | None]
# The cache is not quantized here, so its scales have no use.
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "k_bias", "v_bias")


def read_dense_weights(
    checkpoint: Checkpoint, expert_keys: Collection[str], dtype: torch.dtype, pack: Pack | None
) -> dict[str, Tensor]:
    """Tensors under the checkpoint's own keys. What `pack` does not take is dequantized."""
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    scheme = checkpoint.description.scheme
    for key in checkpoint.tensors:
        module, _, suffix = key.rpartition(".")
        is_cache_scale = bool(scheme.rules) and suffix in _CACHE_SCALES
        if not (key in expert_keys or is_cache_scale or _is_draft_layer(checkpoint, key)):
            modules[module][suffix] = checkpoint.tensors[key]

    for layer_idx in checkpoint.block_keys.keys() - set(checkpoint.description.layer_indices):
        for key in checkpoint.expert_keys(layer_idx).values():
            if not _is_draft_layer(checkpoint, key):
                origin = checkpoint.tensors[key].origin
                raise ValueError(f"{origin} is unexpected: the config has no experts in that layer")

    state = {}
    for module, stored in modules.items():
        if is_quantized(stored):
            encoding = scheme.rule_for_stored([module], stored).encoding
            matrix = encoding.bind(stored, *encoding.matrix_shape(stored))
            tensors, weight_format = matrix.read(), matrix.weight_format
            with errors_about(matrix.origin):
                packed = pack(tensors, (matrix.n, matrix.k), weight_format) if pack else None
            weight = packed_weight(packed, dtype) if packed else weight_format.dequantize(tensors)
            own = {"weight": weight.to(dtype)}
            own |= {"bias": tensors["bias"].clone()} if "bias" in tensors else {}
        else:
            own = {suffix: tensor.read().clone() for suffix, tensor in stored.items()}
        state.update({f"{module}.{suffix}".lstrip("."): t for suffix, t in own.items()})
    return state


def _is_draft_layer(checkpoint: Checkpoint, key: str) -> bool:
    """Multi-token prediction has layers of its own, which `generate` does not run."""
    description = checkpoint.description
    if (match := LAYER_KEY.fullmatch(key)) is None:
        return key.removeprefix("model.").startswith("mtp")
    beyond = int(match[1]) - description.num_layers
    keys = ("num_nextn_predict_layers", "num_mtp_layers")
    return beyond >= 0 and any(beyond < description.config.integer(k, 0, least=0) for k in keys)
