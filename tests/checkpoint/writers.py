"""Writers of quantized checkpoints. Each gives a matrix's tensors and the values they stand for.

compressed-tensors writes and decodes its own dialects. The others are spelled out here, element
by element; scripts/check_dialects.py holds the readers to those formats' own packages.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.base import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoint import tiny

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Dialect:
    config: dict
    write: Callable  # [N, K] weight -> (tensors by suffix, fp32 [N, K])
    format_name: str
    activation_format: str | None = None


def compressed(preset, packing, format_name, activation_format=None, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = QuantizationArgs(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(packing)

    def write(weight):
        n, k = weight.shape
        rows, columns = args.block_structure or (n if args.strategy == "tensor" else 1, 0)
        columns = columns or args.group_size or k
        tiles = F.pad(weight, (0, -k % columns, 0, -n % rows))
        tiles = tiles.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        stored = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        decoded = compressor.decompress(stored, scheme)
        if "fp4" not in packing:
            return stored, decoded["weight"].float()
        # The package decodes FP4 to bfloat16. These are its own steps again, in fp32.
        exact = dequantize(
            x_q=unpack_fp4_from_uint8(stored["weight_packed"], n, k).float(),
            scale=decoded["weight_scale"].detach().float(),
            args=args,
            global_scale=state.get("weight_global_scale"),
        )
        torch.testing.assert_close(exact.bfloat16(), decoded["weight"])
        return stored, exact

    config = {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ["lm_head"],
    }
    return Dialect(config, write, format_name, activation_format)


def _random(weight):
    return torch.Generator().manual_seed(int(weight.abs().sum() * 1000))


def _scales(weight, rows, columns, size):
    """A scale near `size` for each tile, and the same spread over the matrix."""
    n, k = weight.shape
    scales = size * (0.5 + torch.rand(-(-n // rows), -(-k // columns), generator=_random(weight)))
    return scales, lambda s: s.float()[torch.arange(n) // rows][:, torch.arange(k) // columns]


def _codes(weight, count):
    return torch.randint(count, weight.shape, generator=_random(weight))


def _pack(codes, bits, dtype, places=None):
    """Along the last axis, the first value in the lowest bits unless `places` says otherwise."""
    per_item = dtype.itemsize * 8 // bits
    places = places or range(per_item)
    return sum((codes[:, i::per_item] % 2**bits) << bits * j for j, i in enumerate(places)).to(
        dtype
    )


def fp8(rows, columns, suffix, store=lambda scale: scale, powers_of_two=False, **extra):
    def write(weight):
        n, k = weight.shape
        scale, spread = _scales(weight, rows or n, columns or k, 0.01)
        scale = scale.log2().round().exp2() if powers_of_two else scale
        codes = (weight / spread(scale)).to(FP8)
        return {"weight": codes, suffix: store(scale), **extra}, codes.float() * spread(scale)

    return write


def e8m0_bytes(scale):
    return (scale.log2() + 127).to(torch.uint8)


def e8m0(scale):
    return e8m0_bytes(scale).view(torch.float8_e8m0fnu)


def nvfp4(weight, group_size=16):
    codes, (scale, spread) = _codes(weight, 16), _scales(weight, 1, group_size, 100)
    scale, second = scale.to(FP8), weight.abs().max() / 1500
    stored = {"weight": _pack(codes, 4, torch.uint8), "weight_scale": scale}
    stored |= {"weight_scale_2": second, "input_scale": torch.tensor(0.25)}
    return stored, E2M1[codes] * spread(scale) * second


def mxfp4(dtype, suffix, store):
    def write(weight):
        codes, (scale, spread) = _codes(weight, 16), _scales(weight, 1, 32, 0.05)
        scale = scale.log2().round().exp2()
        stored = {"weight": _pack(codes, 4, torch.uint8).view(dtype), suffix: store(scale)}
        return stored, E2M1[codes] * spread(scale)

    return write


def gptq(bits=4, group_size=32, sym=True, desc_act=False, offset=1):
    def write(weight):
        k, generator = weight.shape[1], _random(weight)
        group = k if group_size == -1 else group_size
        codes, scale = _codes(weight, 2**bits), _scales(weight, 1, group, 0.4 / 2**bits)[0].half()
        zero = torch.randint(2**bits, scale.shape, generator=generator)
        zero = torch.full_like(zero, 2 ** (bits - 1)) if sym else zero
        g_idx = (torch.randperm(k, generator=generator) if desc_act else torch.arange(k)) // group
        # GPTQModel subtracts a word of ones from each packed word, so a 0 borrows from the next.
        ones = _pack(torch.full_like(zero.T, offset), bits, torch.int32)
        stored = {
            "qweight": _pack(codes, bits, torch.int32).T,
            "qzeros": _pack(zero.T, bits, torch.int32) - ones,
            "scales": scale.T,
            "g_idx": g_idx.int(),
        }
        return stored, (codes - zero[:, g_idx]) * scale[:, g_idx].float()

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    config |= {"desc_act": desc_act, "checkpoint_format": "gptq" if offset else "gptq_v2"}
    return Dialect(config, write, f"int{bits}")


def compressed_act_order():
    """Older releases of compressed-tensors wrote `weight_g_idx`. This one no longer can."""

    def write(weight):
        codes, scale = _codes(weight, 16), _scales(weight, 1, 32, 0.03)[0]
        g_idx = torch.randperm(weight.shape[1], generator=_random(weight)) // 32
        stored = {"weight_packed": _pack(codes, 4, torch.int32), "weight_scale": scale}
        return stored | {"weight_g_idx": g_idx.int()}, (codes - 8) * scale[:, g_idx]

    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return Dialect(config | {"config_groups": groups}, write, "int4")


def awq(weight):
    codes, (scale, spread) = _codes(weight, 16), _scales(weight, 1, 32, 0.03)
    scale, zero, places = scale.half(), _codes(scale, 16), (0, 2, 4, 6, 1, 3, 5, 7)
    stored = {
        "qweight": _pack(codes.T, 4, torch.int32, places),
        "qzeros": _pack(zero.T, 4, torch.int32, places),
        "scales": scale.T,
    }
    return stored, (codes - spread(zero)) * spread(scale)


def column_pairs(weight):
    codes, (scale, spread) = _codes(weight, 16) - 8, _scales(weight, 1, 32, 0.03)
    stored = {"weight": _pack(codes, 4, torch.int8), "weight_scale_inv": scale}
    return stored | {"input_scale": torch.ones(1)}, codes * spread(scale)


def row_pairs(weight):
    codes, (scale, spread) = _codes(weight, 16) - 8, _scales(weight, 1, 32, 0.03)
    stored = {"weight": _pack(codes.T, 4, torch.uint8).T, "weight_scale": scale}
    stored |= {"weight_scale_2": scale.max() / 448, "input_scale": torch.tensor(0.25)}
    if weight.shape[0] > weight.shape[1]:  # ModelOpt folds some of these into the layer before
        return stored, codes * spread(scale)
    before = 0.5 + torch.rand(weight.shape[1], generator=_random(weight))
    return stored | {"pre_quant_scale": before}, codes * spread(scale) * before


def signed_bytes(weight):
    codes, scale = _codes(weight, 256) - 128, _scales(weight, 1, weight.shape[1], 0.002)[0]
    return {"weight": codes.to(torch.int8), "weight_scale": scale[:, 0]}, codes * scale


def _modelopt(algorithm, *rest, **more):
    return Dialect({"quant_method": "modelopt", "quant_algo": algorithm, **more}, *rest)


def _fp8_method(*rest, **more):
    return Dialect({"quant_method": "fp8", **more}, *rest)


_STATIC = {"input_scale": torch.tensor(0.25)}
_BLOCKS = {"weight_block_size": [128, 128]}
_ROW_BLOCKS = {"weight_block_size": [1, 32]}
DIALECTS = {
    "ct fp8 tensor": compressed("FP8", "float-quantized", "fp8_tensor", "fp8"),
    "ct fp8 channel": compressed("FP8_DYNAMIC", "float-quantized", "fp8_channel", "fp8"),
    "ct fp8 block": compressed("FP8_BLOCK", "float-quantized", "fp8_block", "fp8"),
    "ct mxfp8": compressed("MXFP8", "mxfp8-quantized", "mxfp8", "mxfp8"),
    "ct nvfp4": compressed("NVFP4", "nvfp4-pack-quantized", "nvfp4", "nvfp4"),
    "ct mxfp4": compressed("MXFP4A16", "mxfp4-pack-quantized", "mxfp4"),
    "ct int4": compressed("W4A16", "pack-quantized", "int4", group_size=32),
    "ct int4 asymmetric": compressed("W4A16_ASYM", "pack-quantized", "int4", group_size=32),
    "ct int8 packed": compressed(
        "W8A16", "pack-quantized", "int8", group_size=32, strategy="group"
    ),
    "ct int8 tensor": compressed(
        "W8A16", "pack-quantized", "int8", strategy="tensor", group_size=None, symmetric=False
    ),
    "ct int4 act-order": compressed_act_order(),
    "ct w8a8": compressed("W8A8", "int-quantized", "int8", "int8"),
    "ct w4a8": compressed("W4A8", "pack-quantized", "int4", "int8", group_size=32),
    "ct w4afp8": compressed("W4AFP8", "naive-quantized", "int4", "fp8", group_size=32),
    "fp8 tensor": _fp8_method(
        fp8(0, 0, "weight_scale", torch.squeeze, **_STATIC), "fp8_tensor", "fp8"
    ),
    "fp8 block": _fp8_method(fp8(128, 128, "weight_scale_inv"), "fp8_block", "fp8", **_BLOCKS),
    "fp8 block e8m0": _fp8_method(
        fp8(128, 128, "scale", e8m0, True), "fp8_block", "fp8", **_BLOCKS
    ),
    "mxfp8": Dialect(
        {"quant_method": "mxfp8", **_ROW_BLOCKS},
        fp8(1, 32, "weight_scale_inv", e8m0_bytes, True),
        "mxfp8",
        "mxfp8",
    ),
    "fp8 rows e8m0": _fp8_method(
        fp8(1, 32, "scale", e8m0, True), "mxfp8", "mxfp8", scale_fmt="ue8m0", **_ROW_BLOCKS
    ),
    "deepseek fp4": _fp8_method(
        mxfp4(torch.int8, "scale", e8m0), "mxfp4", "fp8", expert_dtype="fp4", **_BLOCKS
    ),
    "gptq": gptq(),
    "gptq asymmetric": gptq(sym=False),
    "gptq v2": gptq(sym=False, offset=0),
    "gptq whole rows": gptq(group_size=-1, desc_act=True),
    "gptq act-order": gptq(sym=False, desc_act=True),
    "gptq int8 act-order": gptq(bits=8, sym=False, desc_act=True),
    "awq": Dialect({"quant_method": "awq", "group_size": 32, "version": "GEMM"}, awq, "int4"),
    "w4afp8": Dialect({"quant_method": "w4afp8", "group_size": 32}, column_pairs, "int4", "fp8"),
    "modelopt fp8": _modelopt(
        "FP8", fp8(0, 0, "weight_scale", torch.squeeze, **_STATIC), "fp8_tensor", "fp8"
    ),
    "modelopt fp8 channel": _modelopt(
        "FP8_PER_CHANNEL_PER_TOKEN", fp8(1, 0, "weight_scale", torch.squeeze), "fp8_channel", "fp8"
    ),
    "modelopt fp8 block": _modelopt(
        "FP8_PB_WO", fp8(128, 128, "weight_scale", lambda s: s[:, None, :, None]), "fp8_block"
    ),
    "modelopt mxfp8": _modelopt(
        "MXFP8", fp8(1, 32, "weight_scale", e8m0_bytes, True), "mxfp8", "mxfp8"
    ),
    "modelopt nvfp4": _modelopt("NVFP4", nvfp4, "nvfp4", "nvfp4"),
    "modelopt nvfp4 w4a8": _modelopt(
        "W4A8_NVFP4_FP8", lambda weight: nvfp4(weight, 32), "nvfp4", "fp8", group_size=32
    ),
    "modelopt mxfp4": _modelopt(
        "W4A16_MXFP4", mxfp4(torch.uint8, "weight_scale", e8m0_bytes), "mxfp4"
    ),
    "modelopt int8": _modelopt("W8A16", signed_bytes, "int8"),
    "modelopt w4a8": _modelopt("W4A8_AWQ", row_pairs, "int4", "fp8", group_size=32),
}


def is_routed(module):
    return ".experts." in module


def quantize_folder(folder, config, writer_for):
    """Rewrite each matrix that `writer_for(module)` has a writer for. Returns what they hold."""
    decoded = {}

    def change(tensors):
        for key in [key for key, t in tensors.items() if key.endswith(".weight") and t.ndim == 2]:
            module = key.removesuffix(".weight")
            if write := writer_for(module):
                stored, decoded[key] = write(tensors.pop(key))
                tensors.update({f"{module}.{suffix}": t for suffix, t in stored.items()})

    tiny.edit_tensors(folder, change)
    tiny.edit_config(folder, quantization_config=config)
    return decoded


GPT_OSS_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


def write_gpt_oss_blocks(folder, seed):
    """Replace the experts with random MXFP4 blocks, as published. Returns what they hold."""
    decoded, generator = {}, torch.Generator().manual_seed(seed)

    def change(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, k, n = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), generator=generator).byte()
            scales = torch.randint(121, 125, blocks.shape[:3], generator=generator).byte()
            tensors.update({f"{key}_blocks": blocks, f"{key}_scales": scales})
            decoded[key] = convert_moe_packed_tensors(blocks, scales).float()

    tiny.edit_tensors(folder, change)
    return decoded
