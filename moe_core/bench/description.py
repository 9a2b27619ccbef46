"""A model's MoE layers: by its family, or else by the class that transformers has for it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from moe_contracts import MoEProblem

from ..checkpoint.description import describe_files, read_config
from ..checkpoint.families import UnknownFamilyError
from ..checkpoint.files import ModelFiles
from ..checkpoint.routed_experts import RoutedExperts
from ..checkpoint.stored_layer import LAYER_KEY, Checkpoint, StoredLayer
from ..routing import BaseMoeRoutingMethod, RenormalizeMoeRoutingMethod


@dataclass(frozen=True, kw_only=True)
class MoELayers:
    """Each function takes one of `indices`. Only `experts` needs more than the config."""

    indices: tuple[int, ...]
    problem: Callable[[int, torch.dtype | None], MoEProblem]
    routing_method: Callable[[int], BaseMoeRoutingMethod]
    experts: Callable[[int, torch.dtype], RoutedExperts]
    left_out: str = ""  # experts that the model has beside these


def describe_layers(files: ModelFiles) -> MoELayers:
    try:
        description = describe_files(files)
    except UnknownFamilyError:
        if find_spec("transformers") is None:
            raise
        from ..hf.stored import is_in_transformers

        if not is_in_transformers(read_config(files)):
            raise
    else:
        checkpoint = functools.cache(lambda: Checkpoint.open(files))

        def as_stored(index: int, dtype: torch.dtype | None) -> MoEProblem:
            return StoredLayer(checkpoint(), index, dtype).problem

        return MoELayers(
            indices=description.layer_indices,
            # Only a GGUF file's tensors say how each layer is quantized.
            problem=as_stored if files.gguf else description.problem,
            routing_method=description.routing_method,
            experts=lambda index, dtype: StoredLayer(checkpoint(), index, dtype).experts,
            left_out=description.family.left_out,
        )
    return _by_transformers(files)


def _by_transformers(files: ModelFiles) -> MoELayers:
    from ..hf.sites import Site
    from ..hf.stored import StoredArchitecture

    source = StoredArchitecture(files)
    sites = {site.layer_idx: site for site in source.sites}

    def site(index: int) -> Site:
        if index not in sites:
            raise source.settings.error(f"layer {index} is no MoE layer; those are {[*sites]}")
        return sites[index]

    # Text never reaches a tower's experts.
    of_text = tuple(index for index, one in sites.items() if LAYER_KEY.fullmatch(one.path))
    return MoELayers(
        indices=of_text or tuple(sites),
        left_out="the experts outside the decoder" if 0 < len(of_text) < len(sites) else "",
        problem=lambda index, dtype: source.problem(site(index), dtype),
        # The model's own router is not known here, so it is timed as a built-in shape is.
        routing_method=lambda index: RenormalizeMoeRoutingMethod(site(index).problem.top_k),
        experts=lambda index, dtype: source.experts(site(index), dtype),
    )
