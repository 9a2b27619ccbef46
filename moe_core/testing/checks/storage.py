"""Rules 7, 8 and 12: loading, saving, moving, and the state that a unit keeps."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import safetensors.torch
import torch

from moe_contracts.weight_owner import pack_expert

from ..case import Case
from ..catalog import DTYPES
from ..inputs import Batch, make_batch
from ..subject import Subject
from ..trial import Refused, Trial, check, must_raise, require, same_bits


def _each_kernel(subject: Subject) -> list[Case]:
    return subject.biased(subject.each_kernel, tokens=5)


def _packing_cases(subject: Subject) -> Iterator[Case]:
    for case in subject.biased(subject.each_format):
        yield case
        multiple = case.problem.weight_format.input_multiple
        yield subject.vary(case, activation="relu2", hidden=33 * multiple, width=5 * multiple)


@check("packing", _packing_cases)
def _packing(trial: Trial) -> None:
    """rule 8: packing has an exact inverse, and leaves its argument alone"""
    unit, experts = trial.layer.backend, trial.experts
    given = {key: tensor.to(trial.device) for key, tensor in experts.read(0).items()}
    pack_expert(unit, given)
    for key, tensor in experts.read(0).items():
        require(same_bits(given[key], tensor), f"pack wrote to its argument {key}")

    saved = safetensors.torch.load(safetensors.torch.save(trial.layer.state_dict()))
    for key, tensor in experts.by_key().items():
        require(key in saved, f"state_dict has no {key}")
        require(same_bits(saved[key], tensor), f"{key} is not saved as it was loaded")


@check("loading", _each_kernel)
def _loading(trial: Trial) -> None:
    """rule 7: loading is all or nothing, and may be done again"""
    layer = trial.build()
    with must_raise((RuntimeError, ValueError), "running before loading"):
        trial.run(trial.batch, layer)
    first = trial.load(layer)
    trial.run(trial.batch, layer)
    second = trial.load(layer, seed_offset=1)
    expected = trial.expect(trial.batch, second)
    trial.verify(trial.run(trial.batch, layer), expected, "after loading other weights")

    weights = first.by_key()
    last = max(key for key in weights if key.endswith(("w2.weight", "w2.weight_codes")))
    faulty = {
        "missing": (last, {key: t for key, t in weights.items() if key != last}),
        "surplus": ("0.w1.extra", weights | {"0.w1.extra": torch.zeros(1)}),
        "misshapen": (last, weights | {last: weights[last][1:]}),
    }
    for fault, (key, tensors) in faulty.items():
        with must_raise((ValueError, KeyError), f"a {fault} tensor", key):
            layer.load_weights(tensors)
    trial.verify(trial.run(trial.batch, layer), expected, "after loads that failed")

    restored = trial.build()
    restored.load_state_dict(layer.state_dict())
    trial.verify(trial.run(trial.batch, restored), expected, "after load_state_dict")


@check("slots", _each_kernel)
def _slots(trial: Trial) -> None:
    """supports_eplb: all that depends on an expert is in `weights`, and is read on each call"""
    if not trial.subject.unit.capabilities.supports_eplb:
        raise Refused("it does not declare supports_eplb")
    trial.run(trial.batch)
    expected = trial.expect(_rotate_slots(trial, trial.batch))
    trial.verify(trial.run(trial.batch), expected, "after each expert moved to the next slot")


def _rotate_slots(trial: Trial, batch: Batch) -> Batch:
    """Moves each expert to the next slot. Returns `batch` with the experts that its slots hold."""
    for tensor in trial.layer.backend.weights.values():
        # Through `.data`: like a copy from another rank, this bumps no version counter.
        tensor.data.copy_(torch.cat((tensor[-1:], tensor[:-1])))
    return replace(batch, ids=torch.where(batch.ids < 0, -1, (batch.ids - 1) % trial.case.experts))


@check("caches", lambda subject: subject.warmed(subject.biased(subject.each_kernel)))
def _caches(trial: Trial) -> None:
    """rule 7: however often a unit has run, it uses the present weights and inputs"""
    case, inputs = trial.case, trial.batch.on(trial.device)
    rows = slice(None, None, case.tokens // 4 + 1)  # a few, because the oracle is slow

    def run() -> torch.Tensor:
        return trial.layer.forward_routed(*inputs, output_dtype=trial.output_dtype)[rows]

    trial.warm_up(run)
    batch = make_batch(case.but(seed=case.seed + 1))
    batch = replace(batch, ids=batch.ids.roll(1, dims=1))  # a skewed batch's ids ignore the seed
    for tensor, values in zip(inputs, batch.on(trial.device), strict=True):
        tensor.data.copy_(values)
    batch = batch[rows]
    trial.verify(run(), trial.expect(batch), "after the inputs changed in place")
    if trial.subject.unit.capabilities.supports_eplb:
        expected = trial.expect(_rotate_slots(trial, batch))
        trial.verify(run(), expected, "after each expert moved to the next slot")
    expected = trial.expect(batch, trial.load(trial.layer, seed_offset=1))
    trial.verify(run(), expected, "after loading other weights")


@check("module", lambda subject: subject.biased(subject.first, tokens=5))
def _module(trial: Trial) -> None:
    """rule 12: deepcopy, casts and construction on meta work, or leave the weights intact"""
    batch, expected = trial.batch, trial.expected
    twin = copy.deepcopy(trial.layer)
    other = trial.load(trial.layer, seed_offset=1)
    trial.verify(trial.run(batch, twin), expected, "a deepcopy, after its original was reloaded")

    on_meta = trial.build(device="meta")
    on_meta.to_empty(device=trial.device)
    trial.load(on_meta)
    trial.verify(trial.run(batch, on_meta), expected, "built on meta, then loaded")

    # fp32 holds every weight exactly, so the way there and back must lose nothing.
    try:
        trial.layer.float()
    except ValueError:
        when = "after a cast that it refused"
    else:
        trial.layer.to(DTYPES[trial.case.dtype])
        when = "after a cast to fp32 and back"
    trial.verify(trial.run(batch), trial.expect(batch, other), when)


@check("buffers", lambda subject: subject.biased(subject.first, tokens=5))
def _buffers(trial: Trial) -> None:
    """rule 12: torch's tools may overwrite a unit's buffers with another rank's, or move them"""
    layer, other = trial.layer, trial.build()
    require(not list(layer.parameters()), "it has parameters, which FSDP would shard under it")
    trial.load(other, seed_offset=1)
    for each in (layer, other):
        trial.run(trial.batch, each)  # which may make more buffers
    for own, theirs in zip(layer.buffers(), other.buffers(), strict=True):
        own.copy_(theirs).share_memory_()
    trial.verify(trial.run(trial.batch), trial.expected, "with another layer's buffers")
    experts = trial.load(layer.share_memory(), seed_offset=1)
    trial.verify(trial.run(trial.batch), trial.expect(trial.batch, experts), "in shared memory")


CHECKS = (_packing, _loading, _slots, _caches, _module, _buffers)
