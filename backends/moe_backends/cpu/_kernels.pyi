"""csrc/module.cpp. Tensors arrive as addresses, and strides and steps are in bytes."""

from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias, overload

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
    bf16x32 = 4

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
    def transforms_input(self) -> bool: ...
    def set_zeros(self, zeros: _Stack, /) -> None: ...
    def set_block_int(
        self, bits: int, is_narrow: bool, is_nonlinear: bool, subgroups: int, /
    ) -> None: ...
    def set_high(self, high: _Stack, /) -> None: ...
    def set_offsets(self, offsets: _Stack, /) -> None: ...
    def set_subscales(self, subscales: _Stack, /) -> None: ...
    def set_suboffsets(self, suboffsets: _Stack, /) -> None: ...
    def set_factor(self, factor: _Stack, /) -> None: ...
    def set_input_order(self, order: _Stack, /) -> None: ...
    def set_input_scale(self, scale: _Stack, /) -> None: ...

class Experts:
    def __init__(
        self,
        activation: ActivationKind,
        alpha: float,
        beta: float,
        limit: float,
        slots: int,
        gate: Linear,
        up: Linear,
        down: Linear,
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
    def run_backward(self, dy: int, dweights: int, *as_for_run: int | Scalar) -> None: ...
    def run_with_adapters(
        self,
        adapters: list[Adapter],
        adapter_ids: int,
        factors_of_slot: list[int],
        *as_for_run: int | Scalar,
    ) -> None: ...

class LowRank:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        rank: int,
        scale: float,
        dtype: Scalar,
        a: int,
        a_strides: tuple[int, ...],
        b: int,
        b_strides: tuple[int, ...],
        /,
    ) -> None: ...

class Adapter:
    def __init__(self, gate: LowRank, up: LowRank, down: LowRank, /) -> None: ...

class Routing:
    def __init__(
        self,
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
        /,
    ) -> None: ...
    def run(
        self, logits: int, dtype: Scalar, tokens: int, ids: int, weights: int, threads: int, /
    ) -> None: ...

class Linear:
    def __init__(self, path: str, codec: Codec, operand: Operand, matrix: Matrix, /) -> None: ...
    def run(self, x: int, y: int, dtype: Scalar, rows: int, threads: int, /) -> None: ...
    def transforms_input(self) -> bool: ...
    def run_grouped(
        self,
        x: int,
        dtype: Scalar,
        y: int,
        counts: list[tuple[int, int]],
        transposed: bool,
        threads: int,
        /,
    ) -> None: ...

class Block:
    def __init__(
        self,
        experts: Experts,
        router: Linear,
        routing: Routing,
        shared: Experts | None,
        shared_gate: Linear | None,
        first_expert: int,
        /,
    ) -> None: ...
    def run(self, x: int, y: int, dtype: Scalar, ids: int, rows: int, threads: int, /) -> None: ...

def linear(
    path: str,
    operand: Operand,
    weight: int,
    bias: int,
    n: int,
    k: int,
    x: int,
    y: int,
    dtype: Scalar,
    rows: int,
    threads: int,
    /,
) -> None: ...
def rms_norm(
    path: str,
    weight: int,
    size: int,
    epsilon: float,
    offset: float,
    rounds_twice: bool,
    x: int,
    y: int,
    dtype: Scalar,
    rows: int,
    threads: int,
    /,
) -> None: ...
def rotate(
    path: str,
    cos: int,
    sin: int,
    angle_rows: int,
    x: int,
    y: int,
    dtype: Scalar,
    tokens: int,
    heads: int,
    size: int,
    threads: int,
    /,
) -> None: ...
def quantize(
    path: str,
    weight: int,
    dtype: Scalar,
    n: int,
    k: int,
    bits: int,
    group: int,
    codes: int,
    scales: int,
    scale_dtype: Scalar,
    threads: int,
    /,
) -> bool:
    """False if a weight or a scale is not finite."""

def set_own_threads(threads: int, /) -> None:
    """How many threads the calling one works with, in torch too. No other thread is affected."""

def end_threads() -> None: ...
def prefer_huge_pages(address: int, num_bytes: int, /) -> None: ...
def paths() -> list[str]:
    """Those that this CPU can run, the best last."""

def has_product(path: str, codec: Codec, operand: Operand, /) -> bool: ...
def scratch_bytes() -> int:
    """What the calling thread holds."""

def starting_shares(
    ids: Sequence[int], slots: int, panels: int, threads: int, /
) -> list[list[tuple[int, int, int, int]]]:
    """Each thread's tasks: (first sorted row, rows, first panel, panels)."""

def multiply_rate(path: str, operand: Operand, threads: int, /) -> float: ...
def read_bandwidth(path: str, address: int, num_bytes: int, threads: int, /) -> float: ...
