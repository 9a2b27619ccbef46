"""Conversions and products that mean the same on a GPU and in Triton's interpreter.

The interpreter holds bf16 as integers, so its arithmetic on them is meaningless, and it rounds to
bf16 and e4m3 wrongly. There, these functions compute in fp32 and round on the bit pattern.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(values):
    """Any float type to fp32."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return bits.to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """fp32 to `dtype`, rounding to nearest even. Values for e4m3 must be in its range."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits.to(tl.uint16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        # The factor lines fp32's exponent up with e4m3's, subnormals included.
        bits = (values * 2.0**-120).to(tl.uint32, bitcast=True)
        magnitude = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) & 0x7F
        return (((bits >> 24) & 0x80) | magnitude).to(tl.uint8).to(dtype, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def dot(left, right, total, FP8_RUN: tl.constexpr):
    """total + left @ right. fp32 operands keep all their bits: Triton's default is tf32.

    Hopper sums FP8 products in fewer bits than fp32: FP8_RUN of them at a time, or all if None.
    """
    if INTERPRETED:
        return tl.dot(widen(left), widen(right), total, input_precision="ieee")
    elif left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="ieee")
    else:
        return tl.dot(left, right, total, max_num_imprecise_acc=FP8_RUN)


@triton.jit
def await_product(total):
    """`total`, unchanged. Triton cannot see into assembly, so it waits for the product here."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def await_previous_kernel(CHAINED: tl.constexpr):
    """Every kernel calls this before it touches memory.

    A chained kernel is launched while the one before it still runs, which hides the launch. Since
    each waits here, no kernel outlives its successor, and the stream's order holds.
    """
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
