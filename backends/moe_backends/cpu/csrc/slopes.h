// The activations' derivatives. At a clamp's very edge they pass a gradient, as torch's do.
#pragma once

#include "activations.h"

namespace moe::MOE_PATH {

struct Curve {
  Floats value, slope;
};

MOE_INLINE Floats where(Ints mask, Floats value) { return select(mask, value, Floats{}); }

// g * sigmoid(z), for a z that changes `rate` times as fast as g.
MOE_INLINE Curve gated_by_sigmoid(Floats g, Floats z, Floats rate) {
  const Floats s = times_sigmoid(splat(1), z);
  return {g * s, s + g * s * (1 - s) * rate};
}

// Every activation is a curve of the gate times a curve of up.
template <ActivationKind kKind>
MOE_INLINE Curve of_gate(const Activation& a, Floats g) {
  const Floats low = at_most(g, a.limit), positive = at_least(g, 0);
  switch (kKind) {
    case ActivationKind::swiglu:
    case ActivationKind::swiglu_bias: {
      const float rate = kKind == ActivationKind::swiglu_bias ? a.alpha : 1;
      const Curve c = gated_by_sigmoid(low, rate * low, splat(rate));
      return {c.value, where(~(g > a.limit), c.slope)};
    }
    case ActivationKind::swiglu_clamp_after: {
      const Curve c = gated_by_sigmoid(g, g, splat(1));
      return {at_most(c.value, a.limit), where(~(c.value > a.limit), c.slope)};
    }
    case ActivationKind::situ: {
      const Floats t = tanh(g / a.alpha), s = times_sigmoid(splat(1), g);
      return {a.alpha * t * s, s * (1 - t * t + a.alpha * t * (1 - s))};
    }
    case ActivationKind::geglu:
    case ActivationKind::gelu: {
      const Floats below = normal_below(g);
      return {g * below, below + g * 0.398942280f * Exponential(-0.5f * g * g).value()};
    }
    case ActivationKind::geglu_tanh:
      return gated_by_sigmoid(g, 1.59576912f * fma(0.044715f * g, g * g, g),
                              1.59576912f * (1 + 3 * 0.044715f * g * g));
    case ActivationKind::silu:
      return gated_by_sigmoid(g, g, splat(1));
    case ActivationKind::relu2:
      return {positive * positive, 2 * positive};
    case ActivationKind::relu:
      return {positive, where(g > 0, splat(1))};
    case ActivationKind::identity:
      break;
  }
  return {g, splat(1)};
}

template <ActivationKind kKind>
MOE_INLINE Curve of_up(const Activation& a, Floats u) {
  if (kKind >= ActivationKind::relu2) return {splat(1), Floats{}};
  if (kKind >= ActivationKind::geglu) return {u, splat(1)};
  if (kKind == ActivationKind::situ) {
    const Floats t = tanh(u / a.beta);
    return {a.beta * t, 1 - t * t};
  }
  const float offset = kKind == ActivationKind::swiglu_bias ? a.beta : 0;
  return {at_least(at_most(u, a.limit), -a.limit) + offset,
          where(~(magnitude(u) > a.limit), splat(1))};
}

template <int kIndex = 0>
float activate_back(const Activation& activation, const ActivationRow& given) {
  constexpr auto kKind = static_cast<ActivationKind>(kIndex);
  if constexpr (kKind != ActivationKind::identity) {
    if (activation.kind != kKind) return activate_back<kIndex + 1>(activation, given);
  }
  const Activation a = activation;
  const ActivationRow row = given;
  Floats total = {};
  for (int at = 0; at < row.columns; at += kLanes) {
    const Curve g = of_gate<kKind>(a, load<Floats>(row.gate + at));
    const Curve u = of_up<kKind>(a, load<Floats>(row.up + at));
    const Floats dh = load<Floats>(row.dhidden + at), weighted = dh * row.weight;
    total = fma(dh, g.value * u.value, total);
    store(row.up + at, rounded_to(row.type, weighted * g.value * u.slope));
    store(row.gate + at, rounded_to(row.type, weighted * g.slope * u.value));
  }
  return fold_lanes(total, kAdd)[0];
}

}  // namespace moe::MOE_PATH
