"""Rule 9: torch.compile and CUDA graphs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moe_core.layer import ConfigurableMoE

from ..case import Case
from ..inputs import make_batch, make_logits
from ..subject import Subject
from ..trial import Refused, Skipped, Trial, check, require, same_bits
from .routing import routed_expectation


def _residual(layer: ConfigurableMoE, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    result = layer(x, logits)
    return result, x + result


@check("compile", lambda subject: subject.first)
def _compile(trial: Trial) -> None:
    """the layer works under torch.compile, in one graph for all token counts and layers"""
    # The layer is one opaque op, so on a CPU Inductor would only spend time on the addition.
    backend = torch._dynamo.lookup_backend(
        "inductor" if trial.device.type == "cuda" else "aot_eager"
    )
    graphs = []

    def counting(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        graphs.append(graph)
        return backend(graph, inputs)

    def call(layer: ConfigurableMoE, tokens: int) -> None:
        part = Trial(trial.subject, trial.case.but(tokens=tokens))
        logits = make_logits(part.case)
        batch, decided = routed_expectation(part, logits)
        x = batch.x.to(trial.device, copy=True)
        result, total = compiled(layer, x, logits.to(trial.device))
        when = f"compiled, with {tokens} tokens"
        require(same_bits(x, batch.x), f"{when}: x was written to")
        require(torch.equal(total, x + result), f"{when}: the residual sum read something else")
        trial.verify(result[decided], trial.expect(batch, loaded[layer])[decided], when)

    second = trial.build()
    loaded = {trial.layer: trial.experts, second: trial.load(second, seed_offset=1)}
    torch.compiler.reset()
    compiled = torch.compile(_residual, backend=counting, fullgraph=True, dynamic=True)
    for tokens in (1, 7, 0):
        call(trial.layer, tokens)
    before = len(graphs)
    call(trial.layer, 11)
    require(len(graphs) == before, "another token count compiled the graph again")
    call(second, 7)
    require(len(graphs) == before, "another layer compiled the graph again")


def _capture_cases(subject: Subject) -> Iterator[Case]:
    for case in subject.each_kernel if subject.device.type == "cuda" else subject.first:
        yield case.but(tokens=4)
    if subject.device.type == "cuda":
        yield from (case.but(tokens=300) for case in subject.first)


def captured(run: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    run()  # kernels are compiled and workspaces made outside the capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return graph, result


@check("capture", _capture_cases)
def _capture(trial: Trial) -> None:
    """rule 9: a CUDA graph of forward replays correctly"""
    if trial.device.type != "cuda":
        raise Skipped("it needs a CUDA device")
    if trial.subject.unit.capabilities.syncs_host:
        raise Refused("it declares syncs_host")
    case, layer = trial.case, trial.layer
    x, logits = trial.batch.x.to(trial.device), make_logits(case).to(trial.device)
    with torch.cuda.device(trial.device):
        graph, result = captured(lambda: layer(x, logits))

    # A workspace that grows here frees the one that the graph writes to; a guard then takes it.
    trial.run(make_batch(case.but(tokens=4096)))
    guards = [torch.ones(2**power, device=trial.device) for power in range(7, 22) for _ in range(4)]
    other = Trial(trial.subject, case.but(seed=case.seed + 1))
    other_logits = make_logits(other.case)
    batch, decided = routed_expectation(other, other_logits)
    x.copy_(batch.x)
    logits.copy_(other_logits)
    experts = trial.load(layer, seed_offset=1)
    graph.replay()
    when = "replayed with other inputs and weights, after a larger call"
    trial.verify(result[decided], trial.expect(batch, experts)[decided], when)
    require(all((guard == 1).all() for guard in guards), "the replay wrote to freed memory")


CHECKS = (_compile, _capture)
