"""Everything in a checkpoint but its routed experts, as transformers expects to find it."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from moe_contracts import WeightFormat
from moe_contracts.block import PackedMatrix
from moe_core.checkpoint.stored_layer import LAYER_KEY
from moe_core.config.schema import errors_about
from moe_core.dense.packed_weight import packed_weight
from moe_core.dialects.cache_scales import is_cache_scale
from moe_core.dialects.encoding import is_quantized
from moe_core.dialects.stored import StoredTensor

from .stored import StoredArchitecture

Pack = Callable[[Mapping[str, Tensor], tuple[int, int], WeightFormat], PackedMatrix | None]
# Modules that only a layer for multi-token prediction has.
_DRAFT_MODULES = ("eh_proj", "enorm", "hnorm", "shared_head")


def read_dense_weights(
    source: StoredArchitecture, dtype: torch.dtype, pack: Pack | None, exact: Collection[str]
) -> dict[str, Tensor]:
    """Tensors under the checkpoint's own keys. What `pack` does not take is dequantized.

    The model's tensors that are named in `exact` are neither packed nor rounded to `dtype`.
    """
    if pack and source.files.gguf:
        source.files.gguf.warn_of_expanded_linears()
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    scheme, is_draft = source.scheme, draft_key_predicate(source)
    for key in source.dense_keys:
        module, _, suffix = key.rpartition(".")
        # The cache is not quantized here, so its scales have no use.
        is_scale = bool(scheme.rules) and is_cache_scale(key) and not source.names.target(key)
        if not (is_scale or is_draft(key)):
            modules[module][suffix] = source.stored.tensors[key]

    state = {}
    kept_in_fp32 = [glob.replace("*", ".*") for glob in source.skeleton._get_dtype_plan(dtype)]
    for module, stored in modules.items():
        if is_quantized(stored):
            target = source.names.target(f"{module}.weight")
            aliases = [module, *([target.name.removesuffix(".weight")] if target else [])]
            encoding = scheme.rule_for_stored(aliases, stored).encoding
            matrix = encoding.bind(stored, *encoding.matrix_shape(stored))
            tensors, weight_format = matrix.read(), matrix.weight_format
            is_exact, packed = target is not None and target.name in exact, None
            if pack and not is_exact:
                with errors_about(matrix.origin):
                    packed = pack(tensors, (matrix.n, matrix.k), weight_format)
            is_wide = is_exact or any(re.search(p, aliases[-1]) for p in kept_in_fp32)
            held = torch.float32 if is_wide else dtype
            weight = packed_weight(packed, held) if packed else weight_format.dequantize(tensors)
            own = {"weight": weight.to(held)}
            own |= {"bias": tensors["bias"].clone()} if "bias" in tensors else {}
        else:
            own = {suffix: tensor.read().clone() for suffix, tensor in stored.items()}
        state.update({f"{module}.{suffix}".lstrip("."): t for suffix, t in own.items()})
    return state


def draft_key_predicate(source: StoredArchitecture) -> Callable[[str], bool]:
    """Multi-token prediction has layers of its own, which `generate` does not run."""
    paths = (path for path, _ in source.skeleton.named_modules())
    count = 1 + max((int(m[1]) for m in map(LAYER_KEY.fullmatch, paths) if m), default=-1)
    config = source.settings.of_text_model()
    declared = (
        config.integer(k, 0, least=0) for k in ("num_nextn_predict_layers", "num_mtp_layers")
    )
    drafts = set(range(count, count + max(declared)))
    # People set that count to 0 to switch drafting off, and keep the files.
    for match in filter(None, map(LAYER_KEY.fullmatch, source.dense_keys)):
        if int(match[1]) >= count and match[2].startswith(_DRAFT_MODULES):
            drafts.add(int(match[1]))

    def is_draft(key: str) -> bool:
        if match := LAYER_KEY.fullmatch(key):
            return int(match[1]) in drafts and not source.names.target(key)
        return key.removeprefix("model.").startswith("mtp") and not source.names.target(key)

    return is_draft
