// Rows on their way into a product, and out of the layer.
#pragma once

#include "simd.h"

namespace moe::MOE_PATH {

MOE_INLINE Floats load_floats(const char* from, Scalar type) {
  if (type == Scalar::f32) return load<Floats>(from);
  return type == Scalar::bf16 ? (Floats)(load_halves(from) << 16)
                              : from_f16(load<LaneHalves>(from));
}

typedef std::uint8_t PanelBytes __attribute__((vector_size(kPanel)));
typedef std::uint16_t PanelHalves __attribute__((vector_size(2 * kPanel)));

// Vector `v` of a panel's 16 scales.
template <Scalar kType>
MOE_INLINE Floats load_scales(const char* from, int v) {
  if (kType == Scalar::e4m3) {
    const auto pairs = __builtin_convertvector(load<PanelBytes>(from), PanelHalves);
    const Floats scales = from_e4m3_pairs(reinterpret_cast<const char*>(&pairs), 0, v) * 256;
    return (Floats)((Ints)scales | (scales * scales > 448.f * 448));  // the NaN codes read as 480
  }
  if (kType != Scalar::e8m0) return load_floats(from + v * kLanes * size_of(kType), kType);
  // Code 0 (2^-127, below fp32's normal range) counts as zero.
  const Floats scales = (Floats)(load_bytes(from + v * kLanes) << 23);
  return fma(scales, Floats{}, scales);  // code 255 reads as infinity, and stands for NaN
}

// To nearest, ties to even.
MOE_INLINE LaneHalves to_bf16(Floats values) {
  const Words bits = (Words)values, rounded = bits + 0x7FFF + (bits >> 16 & 1);
  const Floats kept = select(values == values, (Floats)rounded, (Floats)splat_word(0x7FC00000));
  return __builtin_convertvector((Words)kept >> 16, LaneHalves);
}

// Stores the first `count` of `values`, or all of them.
MOE_INLINE void store_floats(char* to, Floats values, Scalar type, Index count) {
  if (type == Scalar::f32) {
    if (count >= kLanes) return store(to, values);
    std::memcpy(to, &values, 4 * count);
  } else {
    const LaneHalves halves = type == Scalar::bf16 ? to_bf16(values) : to_f16(values);
    if (count >= kLanes) return store(to, halves);
    std::memcpy(to, &halves, 2 * count);
  }
}

// Inputs `first` onward as a matrix sees them: reordered, scaled, and zero past the end.
MOE_INLINE Floats read_inputs(const Matrix& m, Index slot, const char* row, Scalar type,
                              Index first) {
  const int size = size_of(type);
  if (!m.input_order && first + kLanes <= m.k) {
    const Floats values = load_floats(row + first * size, type);
    return m.input_scale ? values * load<Floats>(m.input_scale[slot] + 4 * first) : values;
  }
  float values[kLanes] = {};
  for (Index i = 0; i < least(kLanes, m.k - first); ++i) {
    const Index k =
        m.input_order ? load<std::int32_t>(m.input_order[slot] + 4 * (first + i)) : first + i;
    values[i] = load_float(row + k * size, type);
    if (m.input_scale) values[i] *= load<float>(m.input_scale[slot] + 4 * k);
  }
  return load<Floats>(values);
}

template <Scalar kType>
void prepare_floats(const Matrix& matrix, Index slot, const char* row, Scalar type, char* out) {
  const Matrix m = matrix;
  for (Index k = 0; k < m.depth; k += kLanes) {
    store_floats(out + k * size_of(kType), read_inputs(m, slot, row, type, k), kType, m.depth - k);
  }
}

// A block's largest magnitude becomes 127. A NaN or an infinity makes its scale NaN.
template <int kBlock>
void prepare_int8(const Matrix& matrix, Index slot, const char* row, Scalar type, char* out) {
  constexpr int V = kBlock / kLanes;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Matrix m = matrix;
  auto* block = reinterpret_cast<Int8Block<kBlock>*>(out);
  for (Index k = 0; k < m.depth; k += kBlock, ++block) {
    Floats values[V];
    Ints sizes = {};
    for (int v = 0; v < V; ++v) {
      values[v] = read_inputs(m, slot, row, type, k + v * kLanes);
      const Ints size = (Ints)values[v] & 0x7FFFFFFF;
      sizes = (Ints)select(size > sizes, (Floats)size, (Floats)sizes);
    }
    std::int32_t top = 0;
    for (int lane = 0; lane < kLanes; ++lane) top = sizes[lane] > top ? sizes[lane] : top;
    const float largest = bits_as<float>(top);
    const bool is_finite = top < 0x7F800000, is_usable = is_finite && largest > 0x1p-120f;
    const float inverse = is_usable ? 127 / largest : 0;
    Ints sums = {};
    for (int v = 0; v < V; ++v) {
      const Floats scaled = is_usable ? values[v] * inverse : Floats{};
      const Ints codes = (Ints)(scaled + kRounder) - bits_as<std::int32_t>(kRounder);
      store(block->codes + v * kLanes, low_bytes((Words)codes));
      sums += codes;
    }
    int halves[2] = {};
    MOE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) halves[lane / 2 % 2] += sums[lane];
    block->sums[0] = halves[0], block->sums[1] = halves[1];
    block->scale = is_finite ? largest / 127 : __builtin_nanf("");
  }
}

// The rows are padded to whole panels; `out` is not.
inline void weighted_sum(const float* const* rows, const float* weights, Index count, Index size,
                         Scalar type, char* out) {
  for (Index at = 0; at < size; at += kLanes) {
    Floats sum = {};
    for (Index i = 0; i < count; ++i) sum = fma(splat(weights[i]), load<Floats>(rows[i] + at), sum);
    store_floats(out + at * size_of(type), sum, type, size - at);
  }
}

}  // namespace moe::MOE_PATH
