"""The host's time for a one-token call of the Triton unit: python -m scripts.host_time

It needs no GPU. The layer is on the CPU, Triton compiles for an H100, and its launcher is a stub.
So the figures leave out the CUDA driver's own time for each launch.
"""

import timeit
from unittest import mock

import torch
import triton

from moe_backends.triton_fused import forward, routing
from moe_contracts import MoEEnvironment
from moe_core import create_moe
from moe_core.resolution import detect_environment
from moe_core.resolution.plan import SimulatedConfig
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.gpu.stub_driver import H100, StubDriver

E, K, H, I = 32, 8, 1024, 512  # noqa: E741


def main() -> None:
    triton.runtime.driver.set_active(StubDriver(lambda *arguments: None))
    env = MoEEnvironment(device_type="cuda", sm=90, providers=detect_environment().providers)
    config = SimulatedConfig(environment=env, moe_backend="TRITON")
    moe = create_moe(RenormalizeMoeRoutingMethod(K), E, H, I, torch.bfloat16, model_config=config)
    specs = moe.backend.setup.canonical_specs
    moe.load_experts(lambda _: {k: torch.zeros(s.shape, dtype=s.dtype) for k, s in specs.items()})
    x, logits = torch.zeros(1, H, dtype=torch.bfloat16), torch.zeros(1, E)
    with (
        mock.patch.object(forward, "device_of", lambda place: H100),
        mock.patch.object(routing, "device_of", lambda place: H100),
        torch.inference_mode(),
    ):
        seconds = min(timeit.repeat(lambda: moe(x, logits), number=200, repeat=50)) / 200
    print(f"{1e6 * seconds:.1f} microseconds for a call of four launches")


if __name__ == "__main__":
    main()
