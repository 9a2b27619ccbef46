"""An adapter's files. Its experts' factors are restated in PEFT's stacked layout, if need be.

On disk they are stacked already; or one for each expert, as `experts.3.w1.lora_A.weight`; or one
stack for each projection, as `experts.w1.lora_A.weight`, where a stack of 1 serves all experts.
Shapes: E experts, r an adapter's rank.
"""

import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from packaging.version import Version
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file
from torch import Tensor, nn

from moe_core.checkpoint.files import read_settings
from moe_core.config.limits import MAX_WIDTH
from moe_core.config.schema import errors_about
from moe_core.dialects.experts import MODULE_NAMES
from moe_core.store.adapters import read_adapter

from .packed import PackedExperts
from .peft_layer import ParamWrapper

_NAMES = {long: short for short, long in MODULE_NAMES.items()}
_UNSTACKED = re.compile(
    r"(?P<module>(?P<block>.*)\.experts\.(?P<expert>\d+\.)?(?P<name>w[123]|gate_proj|up_proj|down_proj))"
    r"\.lora_(?P<side>[AB])\.weight"
)
_PREFIX = "base_model.model."
_Sides = tuple[Tensor, Tensor]  # [E, r, inputs] and [E, r, outputs]


def add_adapter(
    model: Any, config_path: Path, weights_path: Path, name: str, is_trainable: bool
) -> peft.PeftModel:
    settings = dict(read_settings(config_path).values)
    if settings.get("peft_type") != "LORA":
        raise ValueError(f"{config_path}: peft_type is {settings.get('peft_type')}, not LORA")
    config: Any = peft.LoraConfig.from_pretrained(str(config_path.parent))
    config.inference_mode = not is_trainable
    is_wrapped = isinstance(model, peft.PeftModel)
    if is_wrapped and name in model.peft_config:
        raise ValueError(f"the model has an adapter named {name!r} already")
    with errors_about(weights_path):
        tensors = load_file(weights_path)
        stacks = _take_unstacked(model.get_base_model() if is_wrapped else model, tensors, config)
    if is_wrapped:
        _spell_targets_alike(model, config)
        model.add_adapter(name, config)
        model.set_requires_grad(name, is_trainable)
    else:
        model = peft.get_peft_model(model, config, name)
    try:
        is_old = Version(str(settings.get("peft_version") or 0).partition("@")[0]).release < (0, 19)
        _restate(model, tensors, stacks, is_old)
        report = peft.set_peft_model_state_dict(model, tensors, name)
        _check_all_used(weights_path, report, name)
        model.peft_config[name].peft_version = peft.__version__  # whose layout it now has
    except Exception:
        model.delete_adapter(name) if is_wrapped else model.unload()
        raise
    return model if is_trainable else model.eval()  # type: ignore[no-any-return]


def _spell_targets_alike(model: peft.PeftModel, config: Any) -> None:
    """PEFT wants all adapters to target the same parameters, and compares only the spelling."""
    keys = [f".{key.replace('.base_layer', '')}" for key, _ in model.named_parameters()]

    def matches(targets: Iterable[str] | None) -> set[str]:
        return {key for key in keys if key.endswith(tuple(f".{t}" for t in targets or ()))}

    others: Iterable[Any] = model.peft_config.values()
    for targets in (other.target_parameters for other in others if other.peft_type == "LORA"):
        if targets and matches(targets) == matches(config.target_parameters):
            config.target_parameters = [*targets]


def _take_unstacked(
    model: nn.Module, tensors: dict[str, Tensor], config: Any
) -> dict[tuple[PackedExperts, str], _Sides]:
    """Takes them out of `tensors`, and has `config` target their parameters with a scale of 1."""
    paths = {
        module: path.replace(".base_layer", "")
        for path, module in model.named_modules()
        if isinstance(module, PackedExperts)
    }
    given: dict[PackedExperts, dict[str, Tensor]] = {}
    for match in filter(None, map(_UNSTACKED.fullmatch, [*tensors])):
        # A block's own name may have changed since, as block_sparse_moe did to mlp.
        layer = match["block"].removeprefix(_PREFIX).rpartition(".")[0]
        found = [
            m for m, path in paths.items() if f".{path.rsplit('.', 2)[0]}".endswith(f".{layer}")
        ]
        if len(found) != 1:
            raise ValueError(f"{match[0]} is unexpected: {layer} has {len(found)} packed experts")
        name, tensor = _NAMES.get(match["name"], match["name"]), tensors.pop(match[0])
        if match["name"] == "up_proj" and not found[0].layer.problem.activation.is_gated:
            name = "w1"
        if match["side"] == "B" and (rank := tensor.shape[-1] if tensor.ndim else 0):
            pattern = get_pattern_key(config.alpha_pattern, match["module"].removeprefix(_PREFIX))
            alpha = config.alpha_pattern.get(pattern, config.lora_alpha)
            tensor = tensor.float() * (alpha / (math.sqrt(rank) if config.use_rslora else rank))
        key = f"{match['expert'] or ''}{name}.lora_{match['side']}"
        given.setdefault(found[0], {})[key] = tensor

    if given and isinstance(config.target_modules, set):
        kept = {key.split(".lora_")[0].rpartition(".")[2] for key in tensors}
        config.target_modules -= {*_NAMES, *_NAMES.values()} - kept
    stacks = {}
    for experts, own in given.items():
        for parameter, sides in _stacked(experts, own).items():
            stacks[experts, parameter], path = sides, f"{paths[experts]}.{parameter}"
            config.target_parameters = [*(config.target_parameters or ()), path]
            rank = sides[0].shape[1]
            alpha = math.sqrt(rank) if config.use_rslora else rank
            # The first pattern that matches counts.
            config.rank_pattern = {re.escape(path): rank} | config.rank_pattern
            config.alpha_pattern = {re.escape(path): alpha} | config.alpha_pattern
    return stacks


def _stacked(experts: PackedExperts, tensors: dict[str, Tensor]) -> dict[str, _Sides]:
    """By parameter. Gate and up share one, so their ranks lie side by side."""
    problem = experts.layer.problem
    adapter = read_adapter(problem, tensors, 1, range(problem.num_experts), MAX_WIDTH)
    sides = {name: (f.a, f.b) for name, f in adapter.items()}
    stacks = {"down_proj": sides.pop("w2")} if "w2" in sides else {}
    if sides and not problem.activation.is_gated:
        stacks["up_proj"] = sides["w1"]
    elif sides:
        halves = []
        for name, (_, b) in sides.items():
            pair = (b, torch.zeros_like(b))[:: 1 if name == "w1" else -1]
            halves.append(torch.stack(pair, dim=3 if experts.layout.interleaved else 2).flatten(2))
        stacks["gate_up_proj"] = torch.cat([a for a, _ in sides.values()], 1), torch.cat(halves, 1)
    return stacks


def _restate(
    model: nn.Module,
    tensors: dict[str, Tensor],
    stacks: dict[tuple[PackedExperts, str], _Sides],
    is_old: bool,
) -> None:
    """Puts `stacks` into `tensors`, under the keys that PEFT has just given their wrappers."""
    for path, wrapper in model.named_modules():
        if not isinstance(wrapper, ParamWrapper):
            continue
        experts, keys = wrapper.experts, (f"{path}.lora_A.weight", f"{path}.lora_B.weight")
        if (sides := stacks.get((experts, wrapper.parameter_name))) is not None:
            if keys[0] in tensors or keys[1] in tensors:
                raise ValueError(f"the adapter has factors for {path} in two layouts")
            a, b = sides if wrapper.knows_inputs else sides[::-1]
        elif is_old and not experts.is_transposed and {*keys} <= tensors.keys():
            # Before 0.19, PEFT took the last axis of every parameter for its outputs.
            b, a = wrapper.unstack(*(tensors[key] for key in keys))
        else:
            continue
        tensors[keys[0]], tensors[keys[1]] = a.flatten(0, 1), b.permute(2, 1, 0).flatten(1)


def _check_all_used(path: Path, report: Any, name: str) -> None:
    if report.unexpected_keys:
        key = report.unexpected_keys[0].replace(f".{name}.", ".")
        raise ValueError(
            f"{path}: {key} is unexpected: the model and its config have no use for it"
        )
    missing = {key for key in report.missing_keys if re.search(r"\.lora_[AB]\.", key)}
    for key in (own := sorted(key for key in missing if f".{name}." in key)):
        if {re.sub(r"\.lora_[AB]\.", f".lora_{side}.", key) for side in "AB"} - missing:
            raise ValueError(f"{path}: missing {key.replace(f'.{name}.', '.')}")
    if own:
        module = own[0].partition(".lora_")[0]
        warnings.warn(f"{path} has no factors for {module}, which its config targets", stacklevel=4)
