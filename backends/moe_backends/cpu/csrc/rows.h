// Rows on their way into a product, and out of the layer.
#pragma once

#include <type_traits>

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

// The first `count` values, or a whole vector of them; the other lanes are zero.
MOE_INLINE Floats load_floats(const char* from, Scalar type, Index count) {
  if (count >= kLanes) return load_floats(from, type);
  char padded[kVectorBytes] = {};
  if (count > 0) std::memcpy(padded, from, count * size_of(type));
  return load_floats(padded, type);
}

// The nearest values that `type` can hold.
MOE_INLINE Floats rounded_to(Scalar type, Floats values) {
  char stored[kVectorBytes];
  store_floats(stored, values, type, kLanes);
  return load_floats(stored, type);
}

// Folds the lanes into the first `kKept`, half onto half.
template <int kKept = 1, class Vector, class Combine>
MOE_INLINE auto fold_lanes(Vector all, Combine combine) {
  using Lane = std::remove_reference_t<decltype(all[0])>;
  if constexpr (sizeof all == kKept * sizeof(Lane)) {
    return all;
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof all / 2)));
    const char* bytes = reinterpret_cast<const char*>(&all);
    const Half folded = combine(load<Half>(bytes), load<Half>(bytes + sizeof(Half)));
    return fold_lanes<kKept>(folded, combine);
  }
}

constexpr auto kAdd = [](auto a, auto b) __attribute__((always_inline)) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) __attribute__((always_inline)) {
  return a > b ? a : b;
};

// Adding it to a small number leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Reads `Inputs` as their matrix sees them: reordered, scaled, and zero past the end.
class InputReader {
 public:
  MOE_INLINE explicit InputReader(const Inputs& in)
      : order_(in.matrix->input_order ? in.matrix->input_order[in.slot] : nullptr),
        scales_(in.matrix->input_scale ? in.matrix->input_scale[in.slot] : nullptr),
        first_(in.first),
        k_(in.matrix->k),
        type_(in.type) {}

  MOE_INLINE Floats read(const char* row, Index at) const {
    const int size = size_of(type_);
    if (!order_ && at + kLanes <= k_) {
      const Floats values = load_floats(row + (at - first_) * size, type_);
      return scales_ ? values * load<Floats>(scales_ + 4 * at) : values;
    }
    float values[kLanes] = {};
    for (Index i = 0; i < least(kLanes, k_ - at); ++i) {
      const Index k = order_ ? load<std::int32_t>(order_ + 4 * (at + i)) : at + i;
      values[i] = load_float(row + (k - first_) * size, type_);
      if (scales_) values[i] *= load<float>(scales_ + 4 * k);
    }
    return load<Floats>(values);
  }

 private:
  const char *order_, *scales_;
  Index first_, k_;
  Scalar type_;
};

template <Scalar kType>
void prepare_floats(const Inputs& inputs) {
  const Inputs in = inputs;
  const InputReader reader(in);
  const Index last = least(in.last, in.matrix->depth);
  for (Index row = 0; row < in.rows; ++row) {
    for (Index k = in.first; k < last; k += kLanes) {
      store_floats(in.to + row * in.to_stride + k * size_of(kType),
                   reader.read(in.from + row * in.from_stride, k), kType, last - k);
    }
  }
}

// Calls `write(values, block)` for each block of kOperand.
template <Operand kOperand, class Write>
MOE_INLINE void for_each_block(const Inputs in, Write write) {
  constexpr int kBlock = inputs_per_block(kOperand);
  const InputReader reader(in);
  const Index last = least(in.last, in.matrix->k);
  for (Index row = 0; row < in.rows; ++row) {
    for (Index k = in.first; k < last; k += kBlock) {
      Floats values[kBlock / kLanes];
      MOE_UNROLL
      for (int v = 0; v < kBlock / kLanes; ++v)
        values[v] = reader.read(in.from + row * in.from_stride, k + v * kLanes);
      write(values, in.to + row * in.to_stride + operand_bytes(kOperand, k));
    }
  }
}

// A block's largest magnitude becomes 127. A NaN or an infinity makes its scale NaN.
template <Operand kOperand>
void prepare_int8(const Inputs& inputs) {
  constexpr int kBlock = inputs_per_block(kOperand), V = kBlock / kLanes;
  for_each_block<kOperand>(inputs, [](const Floats* values, char* to) {
    auto* block = reinterpret_cast<Int8Block<kBlock>*>(to);
    Ints sizes = {}, sums = {};
    for (int v = 0; v < V; ++v) sizes = kLarger(sizes, (Ints)values[v] & 0x7FFFFFFF);
    const std::int32_t top = fold_lanes(sizes, kLarger)[0];
    const float largest = bits_as<float>(top);
    const bool is_finite = top < 0x7F800000, is_usable = is_finite && largest > 0x1p-120f;
    const float inverse = is_usable ? 127 / largest : 0;
    for (int v = 0; v < V; ++v) {
      const Floats scaled = is_usable ? values[v] * inverse : Floats{};
      const Ints codes = (Ints)(scaled + kRounder) - bits_as<std::int32_t>(kRounder);
      store(block->codes + v * kLanes, low_bytes((Words)codes));
      sums += codes;
    }
    const auto quad = fold_lanes<4>(sums, kAdd);
    block->sums[0] = quad[0] + quad[1], block->sums[1] = quad[2] + quad[3];
    block->scale = is_finite ? largest / 127 : __builtin_nanf("");
  });
}

// The rows are padded to whole panels; `out` is not. Each term is rounded, with no fma, so that
// terms from separate calls add up to the same bits.
inline void weighted_sum(const float* const* rows, const float* weights, Index count, Index size,
                         Scalar type, char* out) {
  for (Index at = 0; at < size; at += kLanes) {
    Floats sum = {};
    for (Index i = 0; i < count; ++i) sum += splat(weights[i]) * load<Floats>(rows[i] + at);
    store_floats(out + at * size_of(type), sum, type, size - at);
  }
}

}  // namespace moe::MOE_PATH
