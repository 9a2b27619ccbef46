"""The activations in fp32, by the value of their `ActivationType`. NaN passes through each."""

import triton
import triton.language as tl


@triton.jit
def _at_most(values, limit):
    return tl.minimum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _at_least(values, limit):
    return tl.maximum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(values):
    return 1 / (1 + tl.exp(-values))


@triton.jit
def _tanh(values):
    # The closed form cancels near 0, where the series is good to fp32's last bits.
    square = values * values
    series = values * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.0625, series, 1 - 2 / (1 + tl.exp(2 * values)))


@triton.jit
def _gelu(values):
    return 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))


@triton.jit
def activate_gated(gate, up, alpha, beta, limit, KIND: tl.constexpr):
    if KIND == "swiglu_bias":
        gate = _at_most(gate, limit)
        return gate * sigmoid(alpha * gate) * (_at_least(_at_most(up, limit), -limit) + beta)
    elif KIND == "swiglu_clamp_after":
        return _at_most(gate * sigmoid(gate), limit) * _at_least(_at_most(up, limit), -limit)
    elif KIND == "situ":
        soft_gate = alpha * _tanh(gate * (1 / alpha)) * sigmoid(gate)
        return soft_gate * beta * _tanh(up * (1 / beta))
    elif KIND == "geglu":
        return _gelu(gate) * up
    else:
        tl.static_assert(KIND == "geglu_tanh")
        return gate * sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up


@triton.jit
def activate(values, KIND: tl.constexpr):
    if KIND == "relu2":
        positive = _at_least(values, 0.0)
        return positive * positive
    elif KIND == "relu":
        return _at_least(values, 0.0)
    elif KIND == "silu":
        return values * sigmoid(values)
    elif KIND == "gelu":
        return _gelu(values)
    else:
        tl.static_assert(KIND == "identity")
        return values
