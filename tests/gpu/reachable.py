"""Every launch that the Triton unit makes for real models, found by running it on meta tensors."""

import itertools
from dataclasses import dataclass, field, replace

import torch

from moe_backends.triton_fused import TritonFusedMoE
from moe_backends.triton_fused.device import Device
from moe_backends.triton_fused.encoding import encodings_of
from moe_backends.triton_fused.experts import borrowed_experts, stored_experts
from moe_backends.triton_fused.forward import quantize, run_experts
from moe_backends.triton_fused.packing import TritonQuantMethod
from moe_backends.triton_fused.products import multiply
from moe_backends.triton_fused.routing import route_tokens
from moe_backends.triton_fused.row_ops import TritonRowOps
from moe_backends.triton_fused.tiles import tile_choices
from moe_backends.triton_fused.unit import MOST_SCRATCH
from moe_contracts import (
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    Int4Format,
    Int8Format,
    MixedFormat,
    MoEBorrowedWeights,
    MoEDeployment,
    MoEEnvironment,
    MoEEplbBinding,
    MoEProblem,
    MoERunContext,
    MoEUnitSetup,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    RoutingSpec,
    SimpleActivation,
    SiTuActivation,
    SwigluBiasActivation,
    UnquantizedFormat,
)
from moe_core.dialects.ggml import GGML_FORMATS
from moe_core.testing.case import Case

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
META = torch.device("meta")


def model(experts, top_k, hidden, width, **options):
    return MoEProblem(
        num_experts=experts,
        top_k=top_k,
        hidden_size=hidden,
        intermediate_size=width,
        dtype=BF16,
        **options,
    )


SWIGLU_MODELS = {
    "Mixtral-8x7B": model(8, 2, 4096, 14336),
    "Mixtral-8x22B": model(8, 2, 6144, 16384),
    "Qwen1.5-MoE-A2.7B": model(60, 4, 2048, 1408),
    "Qwen2-57B-A14B": model(64, 8, 3584, 2560),
    "Qwen3-30B-A3B": model(128, 8, 2048, 768),
    "Qwen3-235B-A22B": model(128, 8, 4096, 1536),
    "Qwen3-Next-80B": model(512, 10, 2048, 512),
    "Qwen3.5-35B-A3B, Laguna-XS": model(256, 8, 2048, 512),
    "Qwen3.5-397B": model(512, 10, 4096, 1024),
    "DeepSeek-V2-Lite": model(64, 6, 2048, 1408),
    "DeepSeek-V2": model(160, 6, 5120, 1536),
    "DeepSeek-V3": model(256, 8, 7168, 2048),
    "DeepSeek-V4-Flash": model(256, 6, 4096, 2048),
    "Kimi-K2": model(384, 8, 7168, 2048),
    "GLM-4.5": model(160, 8, 5120, 1536),
    "GLM-4.5-Air": model(128, 8, 4096, 1408),
    "Llama4-Scout": model(16, 1, 5120, 8192),
    "Llama4-Maverick": model(128, 1, 5120, 8192),
    "OLMoE-1B-7B": model(64, 8, 2048, 1024),
    "Granite-3-1B": model(32, 8, 1024, 512),
    "Granite-3-3B": model(40, 8, 1536, 512),
    "Granite-4.0-H-Small": model(72, 10, 4096, 768),
    "Phi-3.5-MoE": model(16, 2, 4096, 6400),
    "MiniMax-M2": model(256, 8, 3072, 1536),
    "Hunyuan-A13B": model(64, 8, 4096, 3072),
    "ERNIE-4.5-21B": model(64, 6, 2560, 1536),
    "ERNIE-4.5-300B": model(64, 8, 8192, 3584),
}
_GPT_OSS = {"activation": SwigluBiasActivation(1.702, 1.0, 7.0), "bias": True}
OTHER_MODELS = {
    "gpt-oss-20b": model(32, 4, 2880, 2880, **_GPT_OSS),
    "gpt-oss-120b": model(128, 4, 2880, 2880, **_GPT_OSS),
    "Nemotron-3-Nano": model(128, 6, 2688, 1856, activation=SimpleActivation("relu2")),
    "Nemotron-3-Super": model(512, 22, 1024, 2688, activation=SimpleActivation("relu2")),
    "Gemma-4-26B-A4B": model(128, 8, 2816, 704, activation=SimpleActivation("geglu_tanh")),
    "Kimi-K3": model(896, 16, 3584, 3072, activation=SiTuActivation(4.0, 25.0)),
}
# Tried on every model in SWIGLU_MODELS.
VARIANTS = {
    "bf16": {},
    "fp16": {"dtype": FP16},
    "fp32": {"dtype": FP32},
    "fp8 tensor": {"weight_format": Fp8TensorFormat()},
    "fp8 channel": {"weight_format": Fp8ChannelFormat()},
    "fp8 block": {"weight_format": Fp8BlockFormat()},
    "fp8 x fp8 tensor": {"weight_format": Fp8TensorFormat(), "activation_format": "fp8"},
    "fp8 x fp8 channel": {"weight_format": Fp8ChannelFormat(), "activation_format": "fp8"},
    "fp8 x fp8 block": {"weight_format": Fp8BlockFormat(), "activation_format": "fp8"},
    "mxfp8": {"weight_format": Mxfp8Format()},
    "mxfp4": {"weight_format": Mxfp4Format()},
    "nvfp4": {"weight_format": Nvfp4Format()},
    "int8": {"weight_format": Int8Format()},
    "int4": {"weight_format": Int4Format(group_size=128, scale_dtype=BF16)},
    "int4 g32": {"weight_format": Int4Format(group_size=32, scale_dtype=FP16)},
    "int4 awq fp16": {
        "weight_format": Int4Format(group_size=128, scale_dtype=FP16, has_zero_point=True),
        "dtype": FP16,
    },
    "int4 act-order, pre-scaled": {
        "weight_format": Int4Format(group_size=128, has_input_order=True, has_pre_quant_scale=True)
    },
}
# The other models are tried in bf16, and in the format that they are published in.
PUBLISHED_AS = {"gpt-oss": "mxfp4", "Nemotron": "nvfp4", "Kimi-K3": "mxfp4"}

# Gate and up, then down. For the time that compiling takes, most types are on one side only.
GGUF_PAIRS = ("Q4_K Q6_K", "Q2_K Q3_K", "Q5_K Q5_1", "IQ4_XS IQ4_NL", "Q4_1 Q5_0", "Q8_0 Q4_K")


@dataclass(frozen=True, kw_only=True, eq=False)
class Recorder(Device):
    place: torch.device = META
    multiprocessors: int = 132
    launches: list = field(default_factory=list)

    def run(self, kernel, grid, *args, **options):
        self.launches.append((kernel, args, options))


def problems():
    for variant, options in VARIANTS.items():
        for name, problem in SWIGLU_MODELS.items():
            yield f"{variant}, {name}", replace(problem, **options)
    for name, problem in OTHER_MODELS.items():
        yield f"bf16, {name}", problem
        for prefix, variant in PUBLISHED_AS.items():
            if name.startswith(prefix):
                yield f"{variant}, {name}", replace(problem, **VARIANTS[variant])
    for name, problem in (SWIGLU_MODELS | OTHER_MODELS).items():
        yield f"borrowed, {name}", replace(problem, borrowed_weights=True)
    for pair in GGUF_PAIRS:
        first, last = (GGML_FORMATS[name] for name in pair.split())
        mixed = MixedFormat(w1=first, w3=first, w2=last)
        yield f"gguf {pair}", replace(SWIGLU_MODELS["Qwen3-30B-A3B"], weight_format=mixed)


def awkward_problems():
    """No model is like these. They reach code that only a compiler can find fault with."""
    for case in (
        "experts=1,top_k=1,hidden=1,width=1,activation=gelu",
        "hidden=33,width=17,activation=swiglu_clamp_after,bias",
        "hidden=33,width=17,activation=geglu,format=fp8_block,activation_format=fp8",
        "hidden=34,width=18,activation=silu,format=int4,dtype=fp16",
        "hidden=34,width=18,activation=relu,format=int8-g64-fp16-zero-order,dtype=fp32",
    ):
        yield f"awkward, {case}", Case.parse(case).problem
    yield "awkward, groups of 48", model(4, 2, 96, 96, weight_format=Int4Format(group_size=48))
    reordered = Int4Format(group_size=32, has_input_order=True)
    mixed = MixedFormat(w1=reordered, w3=GGML_FORMATS["Q2_K"], w2=UnquantizedFormat())
    yield "awkward, three formats", model(4, 2, 96, 96, weight_format=mixed)


def launches(sm):
    """(label, kernel, args, options) for every problem, choice of tiles and way of sorting."""
    cases = (*problems(), *(awkward_problems() if sm == 90 else ()))
    for label, problem in cases:
        experts = _borrowed(label, problem) if problem.borrowed_weights else stored(problem, sm)
        # The tuner's variants are left to Hopper, for the time that compiling takes.
        encodings = experts.first.encoding, experts.last.encoding
        choices = tile_choices(encodings, problem.dtype, sm)[: None if sm == 90 else 3]
        calls = [(2, "decode"), *((1 if "decode" in c else 8192, c) for c in choices)]
        if label.startswith("awkward"):
            calls = [(1, "decode"), (8192, "prefill")]
        for tokens, choice in calls:
            for launch in call_launches(sm, problem, experts, tokens, choice, MOST_SCRATCH):
                yield f"{label}, {choice}", *launch
        if not problem.borrowed_weights:
            yield from _product_launches(sm, label, problem, experts)
    for launch in _row_op_launches(sm):
        yield "ids and exchanges", *launch


def call_launches(sm, problem, experts, tokens, choice, most_scratch):
    device = Recorder(sm=sm)
    x, x_sf = _empty(tokens, problem.hidden_size, dtype=problem.dtype), None
    if experts.first.encoding.codes == "fp8":
        x, x_sf = quantize(experts.first.encoding, x, device)
    spec = RoutingSpec(top_k=problem.top_k, scoring="softmax", renormalize=True)
    for dtype in (FP32, problem.dtype):
        ids, weights = route_tokens(spec, _empty(tokens, problem.num_experts, dtype=dtype), device)
    output_dtype = FP32 if tokens == 2 else problem.dtype
    ctx = MoERunContext(x=x, x_sf=x_sf, slot_ids=ids, weights=weights, output_dtype=output_dtype)
    run_experts(experts, ctx, choice, most_scratch, device)
    return device.launches


def _product_launches(sm, label, problem, experts):
    regimes = {"decode": 1, "batch": 64, "prefill": 512}
    for name, (outputs, inputs) in problem.projections(problem.intermediate_size).items():
        for (regime, count), transposed in itertools.product(regimes.items(), (False, True)):
            device = Recorder(sm=sm)
            rows = _empty(count, outputs if transposed else inputs, dtype=problem.dtype)
            multiply(experts, name, rows, {0: count}, transposed, device)
            for launch in device.launches:
                yield f"{label}, {'transposed ' * transposed}products, {regime}", *launch


def _row_op_launches(sm):
    device = Recorder(sm=sm)
    ops, table = TritonRowOps(device), [_empty(257, dtype=torch.int32)] * 3
    for tokens, dtype in ((1, BF16), (8192, FP16)):
        ids, weights = _empty(tokens, 8, dtype=torch.int64), _empty(tokens, 8, dtype=dtype)
        ids, weights = ops.clean_routing(ids, weights, 256)
        ops.keep_ids(ids, 32, 64)
        ops.deal_slots(ids, table, _empty(257, dtype=torch.int64), 0)
        rows = _empty(8 * tokens, 7168, dtype=dtype)
        ops.sum_ranks(rows, 8, dtype)
        for x in (
            [_empty(tokens, 7168, dtype=dtype)],
            [_empty(tokens, 7168, dtype=torch.float8_e4m3fn), _empty(tokens, 56, dtype=FP32)],
        ):
            ops.unpack(ops.pack([*x, ids, weights], tokens), [*x, ids, weights])
    return device.launches


def formats(sm):
    """As evidence names them."""
    found = {}
    for _, problem in problems():
        rounding = TritonFusedMoE.can_implement(problem, _deployment(problem, sm)).activation_format
        for weight_format in (problem.weight_format, problem.weight_format.of("w2")):
            found[weight_format.name + (f"+{rounding}" if rounding else "")] = None
    return tuple(found)


def _deployment(problem, sm):
    return MoEDeployment(
        env=MoEEnvironment(device_type="cuda", sm=sm),
        num_local_slots=problem.num_experts,
        local_intermediate_size=problem.intermediate_size,
    )


def _empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def stored(problem, sm):
    slots, deployment = problem.num_experts, _deployment(problem, sm)
    binding = MoEEplbBinding(
        layer_idx=0, num_experts=slots, num_slots=slots, slot_start=0, slot_end=slots
    )
    setup = MoEUnitSetup(
        problem=problem, deployment=deployment, device=torch.device("meta"), binding=binding
    )
    in_fp8 = TritonFusedMoE.can_implement(problem, deployment).activation_format == "fp8"
    encodings = encodings_of(problem.weight_format, fp8_activations=in_fp8)
    layout = TritonQuantMethod(setup, encodings).layout()
    weights = {name: _empty(slots, *spec.shape, dtype=spec.dtype) for name, spec in layout.items()}
    return stored_experts(problem, encodings, weights)


def _borrowed(label, problem):
    """The layouts in which transformers holds experts."""
    slots, hidden, width = problem.num_experts, problem.hidden_size, problem.intermediate_size
    if "gpt-oss" in label:
        both, bias = (
            _empty(slots, hidden, 2 * width, dtype=BF16).mT,
            _empty(slots, width, dtype=BF16),
        )
        weights = MoEBorrowedWeights(
            w1=both[:, 0::2],
            w3=both[:, 1::2],
            w2=_empty(slots, width, hidden, dtype=BF16).mT,
            b1=bias,
            b3=bias,
            b2=_empty(slots, hidden, dtype=BF16),
        )
    elif "Llama4" in label:
        w1, w3 = _empty(slots, hidden, 2 * width, dtype=BF16).mT.chunk(2, dim=1)
        weights = MoEBorrowedWeights(w1=w1, w3=w3, w2=_empty(slots, width, hidden, dtype=BF16).mT)
    else:
        is_gated = problem.activation.is_gated
        both = _empty(slots, (1 + is_gated) * width, hidden, dtype=BF16)
        w1, w3 = both.chunk(2, dim=1) if is_gated else (both, None)
        weights = MoEBorrowedWeights(w1=w1, w3=w3, w2=_empty(slots, hidden, width, dtype=BF16))
    return borrowed_experts(problem, weights)
