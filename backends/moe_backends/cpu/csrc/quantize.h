// Symmetric integer weights, with the scale of each group chosen for the least squared error.
#pragma once

#include "rows.h"

namespace moe::MOE_PATH {

// A group's weight of the largest magnitude is tried at each of these many codes, around the most
// negative one. That side has one code more, and clipping a lone weight can serve the others.
constexpr int kTrials = 16;
constexpr float kFirstTrial = 0.85f, kTrialStep = 0.025f;

MOE_INLINE Floats nearest_codes(Floats values, float middle) {
  const Floats low = splat(-middle), high = splat(middle - 1);
  values = values < low ? low : values;
  return ((values > high ? high : values) + kRounder) - kRounder;
}

// Each lane tries one scale. `extreme` is not zero.
MOE_INLINE float best_scale(const float* weights, Index count, float extreme, float middle) {
  float best = 0, best_gain = -1;
  for (int trial = 0; trial < kTrials; trial += kLanes) {
    Floats reach, products[2] = {}, squares[2] = {};
    for (int lane = 0; lane < kLanes; ++lane)
      reach[lane] = kFirstTrial + (trial + lane) * kTrialStep;
    const Floats inverse = reach * -middle;
    for (Index i = 0; i < count; i += 2) {
      MOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats weight = splat(weights[i + half]);
        const Floats codes = nearest_codes(weight * inverse, middle);
        products[half] = fma(weight, codes, products[half]);
        squares[half] = fma(codes, codes, squares[half]);
      }
    }
    // For given codes, this is the best scale, and it takes `gains` off the squared error.
    const Floats sums = products[0] + products[1], scales = sums / (squares[0] + squares[1]);
    const Floats gains = scales * sums;
    const float top = fold_lanes(gains, kLarger)[0];
    if (top > best_gain)
      best_gain = top, best = fold_lanes(select(gains == top, scales, splat(-2)), kLarger)[0];
  }
  return best * extreme;
}

inline bool quantize(const Quantization& settings, const char* weights, char* codes, char* scales) {
  constexpr int kSearched = 128;  // in a larger group, the largest weight's own scale does as well
  const Quantization q = settings;
  const int size = size_of(q.weight_type);
  const float middle = 1 << (q.bits - 1);
  for (Index first = 0; first < q.inputs; first += q.group, scales += size_of(q.scale_type)) {
    const Index count = least(q.group, q.inputs - first);
    const auto read = [&](Index at) __attribute__((always_inline)) {
      return load_floats(weights + (first + at) * size, q.weight_type, count - at);
    };
    Words ranks = {};  // the magnitude, and then the sign
    for (Index at = 0; at < count; at += kLanes)
      ranks = kLarger(ranks, (Words)read(at) << 1 | (Words)read(at) >> 31);
    const std::uint32_t rank = fold_lanes(ranks, kLarger)[0];
    const float extreme = bits_as<float>(rank >> 1 | rank << 31);
    float scale = extreme / -middle;
    if (q.bits == 4 && count <= kSearched && rank >> 24) {
      alignas(kLine) float relative[kSearched];
      for (Index at = 0; at < count; at += kLanes) store(relative + at, read(at) * (1 / extreme));
      scale = best_scale(relative, count, extreme, middle);
    }
    store_floats(scales, splat(scale), q.scale_type, 1);
    scale = load_float(scales, q.scale_type);
    if (rank >> 24 == 0xFF || scale - scale != 0) return false;
    for (Index at = 0; at < count; at += kLanes) {
      const Floats levels = scale ? nearest_codes(read(at) / scale, middle) : Floats{};
      const LaneBytes bytes = low_bytes((Words)(levels + (middle + kRounder)));
      typedef std::uint16_t Pairs __attribute__((vector_size(kLanes)));
      typedef std::uint8_t Nibbles __attribute__((vector_size(kLanes / 2)));
      const auto nibbles = __builtin_convertvector((Pairs)bytes | (Pairs)bytes >> 4, Nibbles);
      char* to = codes + (first + at) * q.bits / 8;
      if (count - at < kLanes) {
        const void* from = q.bits == 4 ? static_cast<const void*>(&nibbles) : &bytes;
        std::memcpy(to, from, (count - at) * q.bits / 8);
      } else if (q.bits == 4) {
        store(to, nibbles);
      } else {
        store(to, bytes);
      }
    }
  }
  return true;
}

}  // namespace moe::MOE_PATH
