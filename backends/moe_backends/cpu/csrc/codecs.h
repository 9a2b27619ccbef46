// How each kind of line is widened to fp32, in registers.
//
// A line is read in kSteps steps. `fetch` gives one step's bits for vector `v` of the panel, and
// `widen` turns those into the weights of kWays consecutive inputs. The weights come out exact,
// but for a power of two that kGain undoes. `zeros` holds minus the zero point in both halves of
// each lane.
#pragma once

#include "simd.h"

namespace moe::MOE_PATH {

struct Defaults {
  static constexpr Operand kOperand = Operand::f32;
  static constexpr int kWays = 1;
  static constexpr float kGain = 1;
  static constexpr int kMiddle = 0;  // the code of zero, where no zero points are stored
  static constexpr int kTileRows = 6;
  static constexpr int kAccumulators = kRegisters * 3 / 4;
  // With more rows than one tile, widen once into the cache instead of once for each tile.
  static constexpr bool kWidenOnce = false;

  static MOE_INLINE Floats widen(Words bits, int, const char*) { return (Floats)bits; }
  static MOE_INLINE Floats accumulate(Floats w, Floats x, Floats sum) {
    return fma_in_place(w, x, sum);
  }
};

struct F32 : Defaults {
  static constexpr Codec kCodec = Codec::f32;
  static constexpr int kSteps = 1;
  static MOE_INLINE Words fetch(const char* line, int v, int, const char*) {
    return load<Words>(line + v * kVectorBytes);
  }
};

// A lane holds one output's weights for two inputs.
struct Bf16 : Defaults {
  static constexpr Codec kCodec = Codec::bf16;
  static constexpr int kSteps = 2;
  static MOE_INLINE Words fetch(const char* line, int v, int step, const char*) {
    const Words pair = load<Words>(line + v * kVectorBytes);
    return step ? pair & 0xFFFF0000 : pair << 16;
  }
};

#if defined(MOE_BF16_DOT)
// The same lines. Pairs of weights and pairs of inputs pass through the tile as 32-bit values.
struct Bf16Dot : F32 {
  static constexpr Codec kCodec = Codec::bf16;
  static constexpr Operand kOperand = Operand::bf16;
  static MOE_INLINE Floats accumulate(Floats w, Floats x, Floats sum) {
    return dot_bf16(w, x, sum);
  }
};
#endif

// [2 inputs, 16 outputs]
struct F16 : Defaults {
  static constexpr Codec kCodec = Codec::f16;
  static constexpr int kSteps = 2;
  static MOE_INLINE Words fetch(const char* line, int v, int step, const char*) {
    return (Words)from_f16(load<LaneHalves>(line + 2 * (step * kPanel + v * kLanes)));
  }
};

struct Quantized : Defaults {
  static constexpr int kTileRows = 4;
  static constexpr int kAccumulators = kRegisters / 4;
  static constexpr bool kWidenOnce = true;
};

// [2 pairs of inputs, 16 outputs, 2 inputs]
struct E4m3 : Quantized {
  static constexpr Codec kCodec = Codec::e4m3;
  static constexpr int kSteps = 4;
  static constexpr int kAccumulators = kRegisters / 2;
  static constexpr float kGain = 256;
  static MOE_INLINE Words fetch(const char* line, int v, int step, const char*) {
    return (Words)from_e4m3_pairs(line + step / 2 * 2 * kPanel, step % 2, v);
  }
};

// `fetch` gives a signed byte for each of four inputs.
struct SignedBytes : Quantized {
  static constexpr int kWays = 4;
  static constexpr float kGain = 0x1p-24f;
  static MOE_INLINE Floats widen(Words bits, int way, const char*) {
    return to_floats(top_byte(bits, way));
  }
};

// A lane holds one output's unsigned codes for four inputs.
struct Int8 : SignedBytes {
  static constexpr Codec kCodec = Codec::int8;
  static constexpr int kSteps = 1, kMiddle = 128;
  static MOE_INLINE Words fetch(const char* line, int v, int, const char*) {
    return load<Words>(line + v * kVectorBytes) ^ 0x80808080;
  }
};

struct Int8Zero : Int8 {
  static constexpr Codec kCodec = Codec::int8_zero;
  static MOE_INLINE Floats widen(Words bits, int way, const char* zeros) {
    return Int8::widen(bits, way, zeros) - to_floats(0x80000000 - (load<Words>(zeros) << 24));
  }
};

// A lane holds one output's codes for eight inputs: four in the low nibbles, then four in the high.
MOE_INLINE Words nibbles(const char* line, int v, int step) {
  return load<Words>(line + v * kVectorBytes) >> 4 * step & 0x0F0F0F0F;
}

struct Int4 : SignedBytes {
  static constexpr Codec kCodec = Codec::int4;
  static constexpr int kSteps = 2, kMiddle = 8;
  static MOE_INLINE Words fetch(const char* line, int v, int step, const char*) {
    return (Words)((Bytes)nibbles(line, v, step) - kMiddle);
  }
};

struct Int4Zero : Int4 {
  static constexpr Codec kCodec = Codec::int4_zero;
  static MOE_INLINE Words fetch(const char* line, int v, int step, const char* zeros) {
    const UShorts low = load<UShorts>(zeros) & 255;
    return (Words)((Bytes)nibbles(line, v, step) + (Bytes)(low | low << 8));
  }
};

struct E2m1 : SignedBytes {
  static constexpr Codec kCodec = Codec::e2m1;
  static constexpr int kSteps = 2;
  static constexpr float kGain = SignedBytes::kGain / 2;
  // Twice each code's value: 0, 1, 2, 3, 4, 6, 8, 12 and their negatives.
  static MOE_INLINE Words doubled() {
    return repeat_quad(0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC);
  }
  static MOE_INLINE Words fetch(const char* line, int v, int step, const char*) {
    return look_up(doubled(), nibbles(line, v, step));
  }
};

#if defined(MOE_AVX512)
// A vector holds the values of all 16 codes, so one permutation does the masking and converting.
template <class C>
struct LookedUp : C {
  static constexpr float kGain = 1;
  static MOE_INLINE Words fetch(const char* line, int, int step, const char*) {
    return load<Words>(line) >> 4 * step;
  }
  static MOE_INLINE Floats widen(Words bits, int way, const char*) {
    constexpr Floats kInt4 = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    constexpr Floats kE2m1 = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
    const auto values = (Native)(C::kCodec == Codec::int4 ? kInt4 : kE2m1);
    return (Floats)_mm512_permutexvar_epi32((Native)(bits >> 8 * way), values);
  }
};
#else
template <class C>
using LookedUp = C;
#endif

}  // namespace moe::MOE_PATH
