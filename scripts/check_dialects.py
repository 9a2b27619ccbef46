"""Checks the dialect readers against packages that are too heavy for the test suite.

    pip install nvidia-modelopt auto-round torchao
    python scripts/check_dialects.py

Each package writes a matrix. Our reader has to decode those bytes to what the package decodes.
"""

import sys

import torch
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from modelopt.torch.export.quant_utils import pack_int4_in_uint8, to_quantized_weight
from modelopt.torch.quantization import qtensor
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from moe_core.dialects.methods import read_scheme
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import in_memory

N, K = 256, 384
WEIGHT = torch.randn(N, K, generator=torch.Generator().manual_seed(0))


def ours(config, tensors):
    stored = {suffix: in_memory(suffix, tensor) for suffix, tensor in tensors.items()}
    encoding = (
        read_scheme(Settings(config, "config")).rule_for_stored(["a.experts"], stored).encoding
    )
    matrix = encoding.bind(stored, N, K)
    return matrix.weight_format.dequantize(matrix.read())


def modelopt_cases():
    packed, scale, second = qtensor.NVFP4QTensor.quantize(WEIGHT, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    decoded = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    yield "NVFP4", tensors, decoded

    packed, scale = qtensor.MXFP4QTensor.quantize(WEIGHT, 32)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale.view(N, -1)}
    yield "W4A16_MXFP4", tensors, packed.dequantize(scale=scale, block_sizes={-1: 32})

    packed, scale = qtensor.MXFP8QTensor.quantize(WEIGHT)
    yield (
        "MXFP8",
        {"weight": packed._quantized_data, "weight_scale": scale},
        packed.dequantize(scale=scale),
    )

    for algorithm, options in (
        ("FP8", {}),
        ("FP8_PER_CHANNEL_PER_TOKEN", {"axis": 0}),
        ("FP8_PB_WO", {"block_sizes": {-1: 128, -2: 128}}),
    ):
        packed, scale = qtensor.FP8QTensor.quantize(WEIGHT, **options)
        decoded = packed.dequantize(scale=scale, block_sizes=options.get("block_sizes"))
        yield algorithm, {"weight": packed._quantized_data, "weight_scale": scale}, decoded

    # It has no reader for these two, so they get values that they can hold exactly.
    scale = 0.5 + WEIGHT[:, : K // 128].abs()
    exact = (3 * WEIGHT).round().clamp(-8, 7) * scale.repeat_interleave(128, dim=1)
    yield (
        "W4A16_AWQ",
        {"weight": pack_int4_in_uint8(exact, scale, 128), "weight_scale": scale},
        exact,
    )
    exact = (50 * WEIGHT).round().clamp(-128, 127) * scale[:, :1]
    codes = to_quantized_weight(exact, scale[:, 0], "int8_wo")
    yield "W8A16", {"weight": codes, "weight_scale": scale[:, 0]}, exact


def torchao_cases():
    for algorithm, dtype in (
        ("W4A16_MXFP4", torch.float4_e2m1fn_x2),
        ("MXFP8", torch.float8_e4m3fn),
    ):
        scale, codes = to_mx(WEIGHT, dtype, 32)
        decoded = to_dtype(codes, scale, dtype, 32, torch.float32)
        yield algorithm, {"weight": codes, "weight_scale": scale}, decoded
    second = per_tensor_amax_to_scale(WEIGHT.abs().max())
    packed = NVFP4Tensor.to_nvfp4(WEIGHT, per_tensor_scale=second)
    tensors = {"weight": packed.qdata, "weight_scale": packed.scale, "weight_scale_2": second}
    yield "NVFP4", tensors, packed.dequantize(torch.float32)


def auto_round_cases():
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = WEIGHT
    for bits, symmetric in ((4, True), (4, False), (8, True), (8, False)):
        scale = (0.5 + WEIGHT[:, : K // 128].abs()) * 4 / 2**bits
        zero = 2 ** (bits - 1) if symmetric else torch.randint(1, 2**bits, scale.shape)
        packed = QuantLinear(bits, 128, K, N, bias=False)
        packed.pack(linear, scale, zero, device="cpu")
        tensors = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales")}
        packed.scales = packed.scales.float()  # or it would round its result to float16
        config = {"quant_method": "gptq", "bits": bits, "group_size": 128, "sym": symmetric}
        yield config, tensors, packed(torch.eye(K)).T


def main():
    failed = False
    for package, cases in (
        ("nvidia-modelopt", modelopt_cases()),
        ("torchao", torchao_cases()),
        ("auto-round", auto_round_cases()),
    ):
        for config, tensors, expected in cases:
            config = {"quant_algo": config} if isinstance(config, str) else config
            agrees = torch.allclose(ours(config, tensors), expected, rtol=3e-7, atol=0)
            print("agrees " if agrees else "DIFFERS", package, config)
            failed |= not agrees
    sys.exit(failed)


if __name__ == "__main__":
    main()
