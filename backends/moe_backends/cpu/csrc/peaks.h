// Two loops that do nothing but multiply, or nothing but read: the limits that a layer is held to.
#pragma once

#include <type_traits>

#include "simd.h"

namespace moe::MOE_PATH {

MOE_INLINE void keep(Words value) { asm volatile("" : : "m"(value)); }

template <Operand kOperand>
using Sum = std::conditional_t<kOperand == Operand::int8x32, Words, Floats>;

template <Operand kOperand>
MOE_INLINE auto multiply_add(Words a, Words b, Sum<kOperand> sum) {
  if constexpr (kOperand == Operand::f32) {
    return fma_in_place((Floats)a, (Floats)b, sum);
#if defined(MOE_BF16_DOT)
  } else if constexpr (kOperand == Operand::bf16) {
    return dot_bf16((Floats)a, (Floats)b, sum);
#endif
  } else if constexpr (kHasByteDot) {
    return settled(dot_bytes(a, b, sum));
  } else {
    return settled((Words)((UShorts)sum + dot_byte_pairs<true>(a, sum)));
  }
}

template <Operand kOperand>
double spin(Index rounds) {
  constexpr int kChains = kRegisters > 16 ? 16 : 12;
  constexpr int kProducts = kOperand == Operand::f32 ? 1 : kOperand == Operand::bf16 ? 2 : 4;
  const Words a = splat_word(opaque(0x3F003F00u)), b = splat_word(opaque(0x3E003E00u));
  Sum<kOperand> sums[kChains];
  MOE_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = (Sum<kOperand>)splat_word(opaque(0x3F800000u + i));
  for (Index round = 0; round < rounds; ++round) {
    MOE_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = multiply_add<kOperand>(a, b, sums[i]);
  }
  MOE_UNROLL
  for (int i = 0; i < kChains; ++i) keep((Words)sums[i]);
  return 2.0 * rounds * kChains * kLanes * kProducts;
}

// Several streams at once draw more from memory than one does.
inline double read(const char* data, Index bytes) {
  constexpr int kStreams = 4;
  const Index length = bytes / (kStreams * kLine) * kLine;
  Words seen = {};
  for (Index at = 0; at < length; at += kLine) {
    MOE_UNROLL
    for (int i = 0; i < kStreams * kPanelVectors; ++i) {
      seen ^=
          load<Words>(data + i / kPanelVectors * length + at + i % kPanelVectors * kVectorBytes);
    }
  }
  keep(seen);
  return kStreams * length;
}

}  // namespace moe::MOE_PATH
