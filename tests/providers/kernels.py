"""Every kernel that a provider unit calls, with a small problem that reaches it."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from importlib import import_module
from unittest import mock

import torch
import torch.distributed as dist

from moe_contracts import (
    Activation,
    Fp8BlockFormat,
    Fp8TensorFormat,
    Int4Format,
    MoEDeployment,
    MoEEnvironment,
    MoEEplbBinding,
    MoEProblem,
    MoERunContext,
    MoEUnitSetup,
    Mxfp4Format,
    Nvfp4Format,
    SimpleActivation,
    SwigluActivation,
    SwigluBiasActivation,
    UnquantizedFormat,
    WeightFormat,
)
from moe_contracts.unit import build_unit
from moe_contracts.weight_owner import load_slots
from moe_core.resolution import resolve

GPT_OSS = SwigluBiasActivation(1.702, 1.0, clamp=7.0)
# Relative error of a batch. Two roundings to FP8 give about 0.05, and to NVFP4 about 0.17.
RIGHT = {None: 0.02, "fp8": 0.1, "mxfp8": 0.1, "nvfp4": 0.25}


@dataclass(frozen=True)
class Kernel:
    unit: str
    sm: int
    weight_format: WeightFormat = field(default_factory=UnquantizedFormat)
    activation_format: str | None = None
    dtype: torch.dtype = torch.bfloat16
    activation: Activation = field(default_factory=SwigluActivation)
    bias: bool = False
    hidden_size: int = 512
    width: int = 512
    num_experts: int = 3  # on this rank
    ep_size: int = 1
    use_dp: bool = False

    def problem(self):
        return MoEProblem(
            num_experts=self.num_experts * self.ep_size,
            top_k=2,
            hidden_size=self.hidden_size,
            intermediate_size=self.width,
            dtype=self.dtype,
            weight_format=self.weight_format,
            activation_format=self.activation_format,
            activation=self.activation,
            bias=self.bias,
        )

    def environment(self):
        return MoEEnvironment(device_type="cuda", sm=self.sm)

    def resolve(self):
        deployment = MoEDeployment(
            env=self.environment(),
            num_local_slots=self.num_experts,
            local_intermediate_size=self.width,
            ep_size=self.ep_size,
            use_dp=self.use_dp,
            max_num_tokens=256,
        )
        return resolve(self.problem(), deployment, self.unit)

    def build(self):
        """The bare unit, on the CPU. Only running it needs the provider."""
        report, slots = self.resolve(), self.num_experts
        assert report.winner == self.unit, report.describe()
        setup = MoEUnitSetup(
            problem=report.problem,
            deployment=report.deployment,
            device=torch.device("cpu"),
            binding=MoEEplbBinding(
                layer_idx=0, num_experts=slots, num_slots=slots, slot_start=0, slot_end=slots
            ),
            activation_format=report.activation_format,
        )
        return build_unit(report.unit_class, setup)

    def load(self):
        """The unit with random experts in it, and those experts."""
        unit, experts = self.build(), [self.expert(seed) for seed in range(self.num_experts)]
        load_slots(unit, experts.__getitem__)
        return unit, experts

    def expert(self, seed=0):
        """Canonical tensors in which gate, up and down have scales of different sizes."""
        generator, problem, expert = torch.Generator().manual_seed(seed), self.problem(), {}
        for name, (n, k) in problem.projections(self.width).items():
            size = {"w1": 1.0, "w3": 2.7, "w2": 0.6}[name] * (1 + seed) / k**0.5
            weight = torch.randn(n, k, generator=generator) * size
            weight *= 0.5 + torch.rand(n, 1, generator=generator)
            tensors = self.weight_format.quantize(weight.to(self.dtype), name)
            if "weight_scale_inv" in tensors:
                shifts = torch.randint(
                    -1, 2, tensors["weight_scale_inv"].shape, generator=generator
                )
                exponents = tensors["weight_scale_inv"].log2().round() + shifts
                tensors["weight_scale_inv"] = exponents.exp2()
            if "input_scale" in problem.canonical_tensors(name):
                largest = 200.0 * (1 + seed) ** 2 if name == "w2" else 6.0 + seed
                top_code = 448 * 6 if isinstance(self.weight_format, Nvfp4Format) else 448
                tensors["input_scale"] = torch.tensor(largest / top_code)
            if self.bias:
                tensors["bias"] = torch.randn(n, generator=generator).to(self.dtype)
            expert |= {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        return expert

    def sized(self, hidden_size, width):
        return replace(self, hidden_size=hidden_size, width=width)


@contextlib.contextmanager
def alone_in_a_group():
    """The MegaMoE units allocate on a process group, even with one rank."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def double_for(name):
    """The double of the provider with which a name in KERNELS begins."""
    provider = name.partition("-")[0].replace("deepgemm", "deep_gemm")
    return import_module(f"tests.providers.doubles.{provider}")


def run(unit, tokens, ids=(2, 0)):
    """One call on rows of ones, all with the same ids, unless `ids` has a row for each."""
    problem = unit.setup.problem
    x, x_sf = unit.quantize_input(torch.ones(tokens, problem.hidden_size, dtype=problem.dtype))
    ids = torch.as_tensor(ids, dtype=torch.int32).expand(tokens, -1).contiguous()
    weights = torch.ones(ids.shape)
    return unit.run_moe(
        MoERunContext(x=x, x_sf=x_sf, slot_ids=ids, weights=weights, output_dtype=problem.dtype)
    )


def calls_to(calls, name):
    return [call for call in calls if name in call.name.rpartition(".")[2]]


def stacked(experts, *keys):
    """[E, rows of all `keys`, ...], as providers' helpers take them."""
    return torch.stack([torch.cat([expert[key] for key in keys]) for expert in experts])


def same_bits(ours, theirs):
    def as_bytes(tensor):
        return tensor.contiguous().view(-1).view(torch.uint8)

    return ours.shape == theirs.shape and torch.equal(as_bytes(ours), as_bytes(theirs))


_FP16, _RELU2 = torch.float16, SimpleActivation("relu2")
KERNELS = {
    "deepgemm-bf16-90": Kernel("DeepGemmFusedMoE", 90, activation=GPT_OSS, bias=True),
    "deepgemm-bf16-100": Kernel("DeepGemmFusedMoE", 100, activation=_RELU2),
    "deepgemm-fp8-90": Kernel("DeepGemmFusedMoE", 90, Fp8BlockFormat(), "fp8"),
    "deepgemm-fp8-100": Kernel("DeepGemmFusedMoE", 100, Fp8BlockFormat(), "fp8"),
    "deepgemm-mega-fp8": Kernel("MegaMoEDeepGemm", 90, Fp8BlockFormat(), "fp8"),
    "deepgemm-mega-mxfp4": Kernel("MegaMoEDeepGemm", 100, Mxfp4Format(), "mxfp8"),
    "flashinfer-gen-bf16": Kernel("TRTLLMGenFusedMoE", 100, activation=GPT_OSS),
    "flashinfer-gen-fp8": Kernel("TRTLLMGenFusedMoE", 100, Fp8BlockFormat(), "fp8"),
    "flashinfer-gen-nvfp4": Kernel("TRTLLMGenFusedMoE", 100, Nvfp4Format(), "nvfp4"),
    "flashinfer-gen-mxfp4": Kernel(
        "TRTLLMGenFusedMoE", 100, Mxfp4Format(), activation=GPT_OSS, bias=True
    ),
    "flashinfer-cutedsl-bf16": Kernel("CuteDslFusedMoE", 90),
    "flashinfer-cutedsl-nvfp4": Kernel("CuteDslFusedMoE", 100, Nvfp4Format()),
    "flashinfer-cutedsl-nvfp4-relu2": Kernel(
        "CuteDslFusedMoE", 100, Nvfp4Format(), activation=_RELU2
    ),
    "flashinfer-b12x": Kernel("CuteDslB12xFusedMoE", 120, Nvfp4Format(), "nvfp4"),
    "flashinfer-mega": Kernel("MegaMoECuteDsl", 100, Nvfp4Format()),
    "marlin-int4": Kernel("MarlinFusedMoE", 80, Int4Format(group_size=128, scale_dtype=_FP16)),
    "marlin-int4-row": Kernel("MarlinFusedMoE", 89, Int4Format(), activation=_RELU2),
    "marlin-int4-zeros": Kernel(
        "MarlinFusedMoE", 90, Int4Format(group_size=32, has_zero_point=True), dtype=_FP16
    ),
    "marlin-nvfp4": Kernel("MarlinFusedMoE", 90, Nvfp4Format(), activation=GPT_OSS, bias=True),
    "marlin-nvfp4-fp16": Kernel("MarlinFusedMoE", 120, Nvfp4Format(), dtype=_FP16),
    "marlin-mxfp4": Kernel("MarlinFusedMoE", 90, Mxfp4Format(), activation=GPT_OSS, bias=True),
    "trtllm-bf16": Kernel("TrtllmCutlassFusedMoE", 80, activation=GPT_OSS, bias=True),
    "trtllm-fp16": Kernel("TrtllmCutlassFusedMoE", 90, dtype=_FP16),
    "trtllm-fp8": Kernel("TrtllmCutlassFusedMoE", 89, Fp8TensorFormat(), "fp8"),
}
