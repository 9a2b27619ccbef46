"""Kernels that have one workspace for all streams."""

import pytest
import torch

from moe_backends.shared.streams import SharedWorkspace
from tests.providers.doubles.streams import Stream
from tests.providers.kernels import KERNELS, double_for, run


@pytest.mark.providers
@pytest.mark.usefixtures("one_rank_group")
@pytest.mark.parametrize(
    "name", [name for name in KERNELS if any(part in name for part in ("mega", "cutedsl", "b12x"))]
)
def test_layers_on_two_streams_take_turns(name):
    kernel, streams = KERNELS[name].sized(256, 256), (Stream(), Stream())
    units = [kernel.load()[0] for _ in streams]
    with double_for(name).installed(sm=kernel.sm):
        for turn in (0, 1, 0):
            with torch.cpu.stream(streams[turn]):
                run(units[turn], 3)  # the double raises on a race
    assert streams[1].launches < streams[0].launches


def test_no_event_enters_or_leaves_a_captured_graph(monkeypatch):
    workspace, before, captured, after = SharedWorkspace(), Stream(), Stream(), Stream()

    def launch(stream, name):
        with torch.cpu.stream(stream), workspace.use(torch.device("cpu")):
            stream.launches |= {name}

    launch(before, "before")
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        launch(captured, "captured")
    launch(after, "after")
    assert (captured.launches, after.launches) == ({"captured"}, {"before", "after"})
