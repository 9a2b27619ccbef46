"""The key forms that `load_weights` takes, read as canonical tensors of one expert at a time."""

import re
from collections.abc import Callable, Mapping

from torch import Tensor

from moe_contracts import MoEProblem

# A global expert id -> its tensors under keys such as "w1.weight"
ExpertReader = Callable[[int], Mapping[str, Tensor]]

_PER_EXPERT_KEY = re.compile(r"(0|[1-9][0-9]{0,9})\.(.+)")


def expert_reader(problem: MoEProblem, weights: Mapping[str, Tensor]) -> ExpertReader:
    """Raises for any key that nothing would consume. The caller checks what an expert holds."""
    if "gate_up_proj" in weights or "down_proj" in weights:
        return _fused_reader(problem, weights)
    known = problem.canonical_specs(problem.intermediate_size)
    experts: dict[int, dict[str, Tensor]] = {}
    for key, tensor in weights.items():
        match = _PER_EXPERT_KEY.fullmatch(str(key))
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{key} must be a tensor, got {type(tensor).__name__}")
        if match and int(match[1]) < problem.num_experts:
            if match[2] in known:
                experts.setdefault(int(match[1]), {})[match[2]] = tensor
                continue
            if match[2].startswith("w3.") and tensor.numel() == 0:  # TensorRT-LLM's "no gate"
                continue
        raise ValueError(
            f"unexpected tensor {key}: this layer takes {', '.join(known)} "
            f"for experts 0 to {problem.num_experts - 1}"
        )
    return lambda expert: experts.get(expert, {})


def _fused_reader(problem: MoEProblem, weights: Mapping[str, Tensor]) -> ExpertReader:
    """Input-major stacks (or lists) over experts, with the gate half first."""
    hidden, width = problem.hidden_size, problem.intermediate_size
    first = [name for name in problem.projections(width) if name != "w2"]
    shapes: dict[str, tuple[int, ...]] = {
        "gate_up_proj": (hidden, len(first) * width),
        "down_proj": (width, hidden),
    }
    if problem.bias:
        shapes |= {"gate_up_proj.bias": (len(first) * width,), "down_proj.bias": (hidden,)}
    if surplus := [key for key in weights if key not in shapes]:
        raise ValueError(f"unexpected tensor {surplus[0]}: this layer takes {', '.join(shapes)}")
    for key, shape in shapes.items():
        if key not in weights:
            raise ValueError(f"missing tensor {key}")
        stack = weights[key]
        if len(stack) != problem.num_experts or any(one.shape != shape for one in stack):
            found = [len(stack), *(stack[0].shape if len(stack) else ())]
            raise ValueError(f"{key} is {found}, expected {[problem.num_experts, *shape]}")

    def read(expert: int) -> dict[str, Tensor]:
        tensors = {}
        for key in shapes:
            stem, _, suffix = key.partition(".")
            names = ["w2"] if stem == "down_proj" else first
            for name, part in zip(names, weights[key][expert].t().chunk(len(names)), strict=True):
                tensors[f"{name}.{suffix or 'weight'}"] = part
        return tensors

    return read
