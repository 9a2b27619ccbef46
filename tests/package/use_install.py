"""Run by run.sh against one installation."""

import importlib.util
import sys
from pathlib import Path

import torch

import moe_backends
import moe_contracts
import moe_core
from moe_core.routing import RenormalizeMoeRoutingMethod

expected_unit, folder = sys.argv[1:]
for package in (moe_core, moe_backends, moe_contracts):
    location = Path(package.__file__).resolve().parent
    assert location.is_relative_to(Path(folder).resolve()), location
    assert (location / "py.typed").exists()

moe = moe_core.create_moe(RenormalizeMoeRoutingMethod(1), 1, 1, 1)
moe.load_weights({f"0.w{n}.weight": torch.tensor([[v]]) for n, v in ((1, 1.0), (3, 2.0), (2, 1.0))})
assert abs(moe(torch.ones(1, 1), torch.ones(1, 1)).item() - 1.4621171) < 1e-6
assert moe.resolution.winner == expected_unit, moe.resolution.describe()
assert "plugin_broken" not in moe.resolution.describe()

has_channel = importlib.util.find_spec("moe_core.comm._channel") is not None
assert has_channel == (expected_unit == "CpuFusedMoE"), "both are compiled, or neither"
if has_channel:
    importlib.import_module("moe_core.comm._channel")

providers = {"flashinfer", "deep_ep", "deep_gemm", "vllm", "tensorrt_llm"}
optional = providers | {"transformers", "triton", "pydantic"}
assert not optional & sys.modules.keys(), optional & sys.modules.keys()
print(f"{Path(moe_core.__file__).parent.parent.name}: {expected_unit} works")
