// Two loops that do nothing but multiply, or nothing but read: the limits that a layer is held to.
#pragma once

#include "simd.h"

namespace moe::MOE_PATH {

MOE_INLINE void keep(Words value) {
  std::uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  opaque(total);
}

template <Operand kOperand>
double spin(Index rounds) {
  constexpr int kChains = 12;
  constexpr int kProducts = kOperand == Operand::f32 ? 1 : kOperand == Operand::bf16 ? 2 : 4;
  const Words a = splat_word(opaque(0x3F003F00u)), b = splat_word(opaque(0x3E003E00u));
  Words sums[kChains];
  MOE_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat_word(opaque(0x3F800000u + i));
  for (Index round = 0; round < rounds; ++round) {
    MOE_UNROLL
    for (int i = 0; i < kChains; ++i) {
      if constexpr (kOperand == Operand::f32) {
        sums[i] = (Words)fma((Floats)a, (Floats)b, (Floats)sums[i]);
#if defined(MOE_BF16_DOT)
      } else if constexpr (kOperand == Operand::bf16) {
        sums[i] = (Words)dot_bf16((Floats)a, (Floats)b, (Floats)sums[i]);
#endif
      } else if constexpr (kHasByteDot) {
        sums[i] = dot_bytes(a, b, sums[i]);
      } else {
        sums[i] = (Words)((UShorts)sums[i] + dot_byte_pairs<true>(a, sums[i]));
      }
    }
  }
  MOE_UNROLL
  for (int i = 0; i < kChains; ++i) keep(sums[i]);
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
