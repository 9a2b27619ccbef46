"""Finding the layers of a model."""

from torch import nn

from moe_core.layer import ConfigurableMoE


def layers_of(model: nn.Module) -> dict[int, ConfigurableMoE]:
    """The model's MoE layers by `layer_idx`. The model may be one such layer."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"a model must be a torch.nn.Module, got {type(model).__name__}")
    layers = {}
    for module in model.modules():
        if isinstance(module, ConfigurableMoE):
            if module.layer_idx in layers:
                raise ValueError(f"two layers have layer_idx {module.layer_idx}; give each its own")
            layers[module.layer_idx] = module
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no ConfigurableMoE. For a transformers model, "
            "use moe_core.hf.load_model or convert"
        )
    return layers
