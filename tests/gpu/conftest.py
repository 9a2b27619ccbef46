from importlib.util import find_spec

import pytest
import torch

from moe_core.resolution import detect_environment


@pytest.fixture
def device():
    """Where Triton's kernels run: in the interpreter if that is on, and else on a GPU."""
    if detect_environment(torch.device("cpu")).triton_interpreter:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU or TRITON_INTERPRET=1")
    return torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def address_faults():
    """Fails a test in which an interpreted kernel strays or races, even if the error is caught."""
    if not (detect_environment(torch.device("cpu")).triton_interpreter and find_spec("triton")):
        yield None
        return
    from tests.gpu.addresses import checked_addresses

    with checked_addresses() as faults:
        yield faults
    assert not faults
