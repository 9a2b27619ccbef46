"""csrc/module.cpp. Tensors arrive as addresses, and strides and steps are in bytes."""

from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

_Stack: TypeAlias = tuple[int, int]  # an address, and the stride from slot to slot

class Scalar(Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    e4m3 = 3
    e8m0 = 4

class Codec(Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    e4m3 = 3
    int8 = 4
    int8_zero = 5
    int4 = 6
    int4_zero = 7
    e2m1 = 8

class Operand(Enum):
    f32 = 0
    bf16 = 1
    int8x32 = 2
    int8x16 = 3

class Scoring(Enum):
    softmax = 0
    sigmoid = 1
    sqrt_softplus = 2

class ActivationKind(Enum):
    swiglu = 0
    swiglu_clamp_after = 1
    swiglu_bias = 2
    situ = 3
    geglu = 4
    geglu_tanh = 5
    relu2 = 6
    relu = 7
    silu = 8
    gelu = 9
    identity = 10

class Matrix:
    @staticmethod
    def packed(n: int, k: int, depth: int, codes: _Stack, panel_stride: int, /) -> Matrix: ...
    @staticmethod
    def borrowed(
        n: int, k: int, depth: int, codes: _Stack, n_step: int, k_step: int, /
    ) -> Matrix: ...
    def set_scales(self, scales: _Stack, dtype: Scalar, group: int, width: int, /) -> None: ...
    def set_bias(self, bias: _Stack, dtype: Scalar, step: int, /) -> None: ...
    def set_zeros(self, zeros: _Stack, /) -> None: ...
    def set_factor(self, factor: _Stack, /) -> None: ...
    def set_input_order(self, order: _Stack, /) -> None: ...
    def set_input_scale(self, scale: _Stack, /) -> None: ...

class Experts:
    def __init__(
        self,
        path: str,
        codec: Codec,
        operand: Operand,
        activation: ActivationKind,
        alpha: float,
        beta: float,
        limit: float,
        slots: int,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        /,
    ) -> None: ...
    def run(
        self,
        x: int,
        x_dtype: Scalar,
        ids: int,
        weights: int,
        y: int,
        y_dtype: Scalar,
        tokens: int,
        top_k: int,
        threads: int,
        /,
    ) -> None: ...

def route(
    logits: int,
    dtype: Scalar,
    tokens: int,
    experts: int,
    top_k: int,
    scoring: Scoring,
    renormalize: bool,
    norm_epsilon: float,
    norm_floor: float,
    scaling_factor: float,
    selection_bias: int,
    n_group: int,
    topk_group: int,
    ranks_groups_by_two: bool,
    ids: int,
    weights: int,
    threads: int,
    /,
) -> None: ...
def end_threads() -> None: ...
def prefer_huge_pages(address: int, num_bytes: int, /) -> None: ...
def paths() -> list[str]:
    """Those that this CPU can run, the best last."""

def has_bf16_dot(path: str, /) -> bool: ...
def scratch_bytes() -> int:
    """What the calling thread holds."""

def starting_shares(
    ids: Sequence[int], slots: int, panels: int, threads: int, /
) -> list[list[tuple[int, int, int, int]]]:
    """Each thread's tasks: (first sorted row, rows, first panel, panels)."""

def multiply_rate(path: str, operand: Operand, threads: int, /) -> float: ...
def read_bandwidth(path: str, address: int, num_bytes: int, threads: int, /) -> float: ...
