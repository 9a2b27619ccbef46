"""Stand-in CUDA devices for a CPU build of torch. They earn no "ran" label.

After `install()`, "cuda:0" and "cuda:1" hold plain tensors with real values, in every thread. Each
operation is computed at once by torch's CPU kernel, or by Triton's interpreter, and is checked
against CUDA's rules. It raises `CudaError` for:

- tensors of different devices in one operation, or a Triton launch off the current device;
- a host wait inside a graph capture, or in another thread during one;
- replaying a graph whose inputs have been freed;
- memory that two streams use in no order, or that is freed while another stream may use it;
- a CPU tensor, or a second device, in an NCCL group.

Unwritten memory, the outputs of a graph before its replay, and the target of a `non_blocking` copy
to the host before the host has waited, all hold bytes of 0xFF: NaN, or -1.

A test in tests/stand_in sets `pytestmark = pytest.mark.stand_in`, and uses torch as on a GPU. Run
it with `pytest -m stand_in tests/stand_in`. Any other process, such as a rank, calls `install()`
before anything imports triton. It cannot be undone.

    from tests.stand_in import gpu

    with gpu.recording() as log:
        layer(x, logits)
    log.operations  # ["triton.route", "copy_", "nccl.all_reduce", ...]: no views or allocations
    log.waits       # ["item at moe_core/runtime/inputs.py:66", ...]
    log.entries     # both, and messages over gloo, each with its kind, device and thread

    with gpu.kernels_skipped():  # Triton's launches are only counted, so a probe fails
    with gpu.fake_world(8, "cpu:gloo,cuda:nccl"):  # rank 0 of 8, whose peers all echo it
    with gpu.nccl_world("nccl", "cuda:1"):  # in a rank of a `RankPool`: real values over gloo

`init_process_group("nccl")` and `new_group` work too. An operation is one call of a torch operator,
a Triton kernel, a collective or a replay; on a GPU some operators, such as `sort`, take several
launches. Nothing here shows speed, a GPU's rounding, a race inside a kernel, or a dtype that only
the CPU's kernel takes. Autograd's backward pass and Inductor do not run on it, and a tensor's
device must be given as "cuda:1", not as 1.
"""

from .installation import install
from .kernels import kernels_skipped
from .nccl import fake_world, nccl_world
from .streams import CudaError, recording

__all__ = [
    "CudaError",
    "fake_world",
    "install",
    "kernels_skipped",
    "nccl_world",
    "recording",
]
