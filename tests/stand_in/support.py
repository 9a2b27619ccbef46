import torch

from tests.stand_in import gpu


def captured(run, device="cuda:1"):
    """The graph of `run`, and its output. The device is never 0, which is everyone's default."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        return graph, run()


def waits_of(run):
    with gpu.recording() as log:
        run()
    return log.waits
