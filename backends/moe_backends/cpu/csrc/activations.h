// The activations of moe_contracts, to within a few units in fp32's last place. NaN stays NaN.
#pragma once

#include "rows.h"

namespace moe::MOE_PATH {

MOE_INLINE Floats at_most(Floats x, float limit) { return select(x > limit, splat(limit), x); }
MOE_INLINE Floats at_least(Floats x, float limit) { return select(x < limit, splat(limit), x); }
MOE_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

// e^x = (1 + fraction) * power, where `power` is a power of two, zero or infinity.
struct Exponential {
  Floats fraction, power;

  MOE_INLINE explicit Exponential(Floats x) {
    constexpr float kBiased = kRounder + 127;  // leaves a biased exponent in the low bits
    x = at_most(at_least(x, -88), 89);
    const Floats shifted = fma(x, splat(1.44269504f), splat(kBiased)), n = shifted - kBiased;
    // ln 2 in two parts, the first of which multiplies exactly.
    const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2};
    Floats series = splat(1.f / 5040);
    for (const float term : kTaylor) series = fma(series, r, splat(term));
    fraction = fma(series * r, r, r);
    power = (Floats)((Words)shifted << 23);
  }

  MOE_INLINE Floats value() const { return (fraction + 1) * power; }
  MOE_INLINE Floats minus_one() const { return fma(fraction, power, power - 1); }
};

MOE_INLINE Floats times_sigmoid(Floats value, Floats x) {
  return value / (1 + Exponential(-x).value());
}
MOE_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

MOE_INLINE Floats tanh(Floats x) {
  const Floats grown = Exponential(at_most(2 * magnitude(x), 40)).minus_one();
  return (Floats)((Words)(grown / (grown + 2)) | ((Words)x & 0x80000000));
}

// The normal tail comes from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
MOE_INLINE Floats normal_below(Floats x) {
  const Floats z = magnitude(x) * 0.707106781f, t = 1 / fma(z, splat(0.3275911f), splat(1));
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  for (const float term : kTerms) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * t * Exponential(-z * z).value();
  return select(x < 0, tail, 1 - tail);
}
MOE_INLINE Floats gelu(Floats x) { return x * normal_below(x); }

template <ActivationKind kKind>
MOE_INLINE Floats apply(const Activation& a, Floats gate, Floats up) {
  const Floats clamped_gate = at_most(gate, a.limit);
  const Floats clamped_up = at_least(at_most(up, a.limit), -a.limit);
  switch (kKind) {
    case ActivationKind::swiglu:
      return silu(clamped_gate) * clamped_up;
    case ActivationKind::swiglu_clamp_after:
      return at_most(silu(gate), a.limit) * clamped_up;
    case ActivationKind::swiglu_bias:
      return times_sigmoid(clamped_gate, a.alpha * clamped_gate) * (clamped_up + a.beta);
    case ActivationKind::situ:
      return times_sigmoid(a.alpha * tanh(gate / a.alpha), gate) * a.beta * tanh(up / a.beta);
    case ActivationKind::geglu:
      return gelu(gate) * up;
    case ActivationKind::geglu_tanh:  // (1 + tanh(y)) / 2 is sigmoid(2y)
      return times_sigmoid(gate, 1.59576912f * fma(0.044715f * gate, gate * gate, gate)) * up;
    case ActivationKind::relu2:
      return at_least(gate, 0) * at_least(gate, 0);
    case ActivationKind::relu:
      return at_least(gate, 0);
    case ActivationKind::silu:
      return silu(gate);
    case ActivationKind::gelu:
      return gelu(gate);
    case ActivationKind::identity:
      break;
  }
  return gate;
}

template <int kIndex = 0>
void activate(const Activation& activation, float* gate, const float* up, int rows, int columns) {
  constexpr auto kKind = static_cast<ActivationKind>(kIndex);
  if constexpr (kKind != ActivationKind::identity) {
    if (activation.kind != kKind) return activate<kIndex + 1>(activation, gate, up, rows, columns);
  }
  const Activation a = activation;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes) {
      const int at = row * kTaskColumns + column;
      store(gate + at, apply<kKind>(a, load<Floats>(gate + at), load<Floats>(up + at)));
    }
  }
}

}  // namespace moe::MOE_PATH
