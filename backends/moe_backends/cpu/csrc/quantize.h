// Symmetric integer weights. With 8 bits a group's largest magnitude becomes 127; with 4, the scale
// is searched for.
#pragma once

#include "rows.h"

namespace moe::MOE_PATH {

// The weight of the largest magnitude goes to the negative side, which has one code more. It is
// tried at each of these shares of that side, since clipping it can serve the other weights.
constexpr int kTrials = 16;
constexpr float kFirstTrial = 0.85f, kTrialStep = 0.025f;
// Errors in large weights do more harm, so each counts by this plus its weight's relative size.
constexpr float kLeastStress = 0.4f;
constexpr int kLargestSearch = 128;  // weights in a group

// The nearest codes in [-middle, middle), plus kRounder. `values * factor` must be small.
MOE_INLINE Ints nearest_codes(Floats values, Floats factor, int middle) {
  const Ints zero = (Ints)splat(kRounder), low = zero - middle, high = zero + (middle - 1);
  const Ints codes = kLarger((Ints)fma(values, factor, splat(kRounder)), low);
  return codes < high ? codes : high;
}

// Each lane tries one scale, on weights of which the largest is 1.
MOE_INLINE float best_scale(const float* weights, Index count, int middle) {
  float best = 0, best_gain = -1;
  for (int trial = 0; trial < kTrials; trial += kLanes) {
    Floats shares, products[2] = {}, squares[2] = {};
    MOE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      shares[lane] = kFirstTrial + (trial + lane) * kTrialStep;
    const Floats factors = shares * float(-middle);
    for (Index i = 0; i < count; i += 2) {
      MOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats weight = splat(weights[i + half]);
        const Floats codes = (Floats)nearest_codes(weight, factors, middle) - kRounder;
        const Floats stressed = codes * (kLeastStress + __builtin_fabsf(weights[i + half]));
        products[half] = fma(weight, stressed, products[half]);
        squares[half] = fma(codes, stressed, squares[half]);
      }
    }
    // For given codes this is the best scale, and it takes `gains` off the squared error.
    const Floats sums = products[0] + products[1], scales = sums / (squares[0] + squares[1]);
    const Ints gains = (Ints)(scales * sums);
    const std::int32_t top = fold_lanes(gains, kLarger)[0];
    if (bits_as<float>(top) <= best_gain) continue;
    best_gain = bits_as<float>(top);
    best = -bits_as<float>(fold_lanes((Ints)-scales & (gains == top), kLarger)[0]);
  }
  return best;
}

template <Scalar kType, int kBits>
class RowQuantizer {
 public:
  // Groups are taken a few at a time, step by step, so that their long chains overlap.
  static bool run(const Quantization q, const char* weights, char* codes, char* scales) {
    constexpr int kSize = size_of(kType);
    const int scale_size = size_of(q.scale_type);
    for (Index first = 0; first < q.inputs; first += kLanes * q.group) {
      const int groups = least(kLanes, ceil_div(q.inputs - first, q.group));
      const auto start = [&](int g) { return first + g * q.group; };
      const auto size = [&](int g) { return least(q.group, q.inputs - start(g)); };
      alignas(kLine) float extremes[kLanes] = {}, relative[kLanes][kLargestSearch];
      for (int g = 0; g < groups; ++g) extremes[g] = extreme(weights + start(g) * kSize, size(g));
      const Floats largest = load<Floats>(extremes), inverses = 1 / largest;
      Floats shares = select(largest < 0, splat(-1.f / (kMiddle - 1)), splat(1.f / (kMiddle - 1)));
      if (kBits == 4) {
        for (int g = 0; g < groups; ++g) {
          for (Index at = 0; at < size(g); at += kLanes)
            store(relative[g] + at, read(weights + start(g) * kSize, at, size(g)) * inverses[g]);
        }
        for (int g = 0; g < groups; ++g) {
          if (inverses[g] - inverses[g] == 0) shares[g] = best_scale(relative[g], size(g), kMiddle);
        }
      }
      const Floats stored = rounded_to(q.scale_type, largest * shares);
      if (fold_lanes((Ints)stored & 0x7FFFFFFF, kLarger)[0] >= 0x7F800000) return false;
      store_floats(scales + first / q.group * scale_size, stored, q.scale_type, groups);
      // A scale too small to invert stands for weights that are as good as zero.
      const Floats factors = select(((Ints)stored & 0x7F800000) != 0, 1 / stored, Floats{});
      for (int g = 0; g < groups; ++g)
        write_codes(weights + start(g) * kSize, size(g), factors[g], codes + start(g) * kBits / 8);
    }
    return true;
  }

 private:
  static constexpr int kMiddle = 1 << (kBits - 1);

  static MOE_INLINE Floats read(const char* weights, Index at, Index count) {
    return load_floats(weights + at * size_of(kType), kType, count - at);
  }

  // The weight of the largest magnitude. NaN counts as larger than any.
  static MOE_INLINE float extreme(const char* weights, Index count) {
    Words ranks = {};  // the magnitude, and then the sign
    for (Index at = 0; at < count; at += kLanes) {
      const Words bits = (Words)read(weights, at, count);
      ranks = kLarger(ranks, bits << 1 | bits >> 31);
    }
    const std::uint32_t rank = fold_lanes(ranks, kLarger)[0];
    return bits_as<float>(rank >> 1 | rank << 31);
  }

  static MOE_INLINE void write_codes(const char* weights, Index count, float factor, char* codes) {
    for (Index at = 0; at < count; at += kLanes) {
      const Ints levels = nearest_codes(read(weights, at, count), splat(factor), kMiddle) + kMiddle;
      const LaneBytes bytes = low_bytes((Words)levels);
      typedef std::uint16_t Pairs __attribute__((vector_size(kLanes)));
      typedef std::uint8_t Nibbles __attribute__((vector_size(kLanes / 2)));
      const auto nibbles = __builtin_convertvector((Pairs)bytes | (Pairs)bytes >> 4, Nibbles);
      const void* from = kBits == 4 ? static_cast<const void*>(&nibbles) : &bytes;
      if (count - at >= kLanes) {
        std::memcpy(codes + at * kBits / 8, from, kLanes * kBits / 8);
      } else {
        std::memcpy(codes + at * kBits / 8, from, (count - at) * kBits / 8);
      }
    }
  }
};

template <int kType = 0>
bool quantize(const Quantization& q, const char* weights, char* codes, char* scales) {
  if constexpr (Scalar(kType) != Scalar::f16) {
    if (q.weight_type != Scalar(kType)) return quantize<kType + 1>(q, weights, codes, scales);
  }
  return (q.bits == 4 ? RowQuantizer<Scalar(kType), 4>::run : RowQuantizer<Scalar(kType), 8>::run)(
      q, weights, codes, scales);
}

}  // namespace moe::MOE_PATH
