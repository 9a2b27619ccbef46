import pytest
import torch

from tests.stand_in import gpu
from tests.stand_in.gpu import streams


def _is_chosen(config):
    return config.option.markexpr.partition(" ")[0] == "stand_in"


def pytest_configure(config):
    # It changes the whole process, and must come before a test module imports triton.
    if _is_chosen(config) and not torch.backends.cuda.is_built():
        gpu.install()


@pytest.fixture(autouse=True)
def fresh_device(request):
    if not _is_chosen(request.config) or torch.backends.cuda.is_built():
        pytest.skip("needs a CPU build of torch, and `-m stand_in`")
    yield
    torch.cuda.set_device(0)
    errors, streams.late_errors[:] = [*streams.late_errors], []
    assert not errors
