// Vectors, and the few operations that need an instruction set's own intrinsics. The rest of the
// kernels use the compiler's vector arithmetic, and are the same on every path.
//
// The build defines MOE_PATH (a namespace), and some of MOE_AVX2, MOE_AVX512, MOE_INT8_DOT,
// MOE_BF16_DOT, MOE_AMX and MOE_I8MM.
#pragma once

#include "kernels.h"

#if defined(MOE_AVX2) || defined(MOE_AVX512)
#include <immintrin.h>
#define MOE_X86
#elif defined(__aarch64__)
#include <arm_neon.h>
#define MOE_NEON
#endif

#if defined(MOE_AVX512)
#define MOE_WIDE(name) _mm512_##name
#else
#define MOE_WIDE(name) _mm256_##name
#endif

#define MOE_UNROLL _Pragma("GCC unroll 16")
#define MOE_NO_UNROLL _Pragma("GCC unroll 1")

namespace moe::MOE_PATH {

#if defined(MOE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
using Native = __m512i;
#elif defined(MOE_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
using Native = __m256i;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kPanelVectors = kPanel / kLanes;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef std::int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef std::uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef std::int16_t Shorts __attribute__((vector_size(kVectorBytes)));
typedef std::uint16_t UShorts __attribute__((vector_size(kVectorBytes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
// One element for each lane of `Floats`.
typedef std::uint16_t LaneHalves __attribute__((vector_size(2 * kLanes)));
typedef std::int8_t LaneBytes __attribute__((vector_size(kLanes)));

MOE_INLINE Floats splat(float value) { return value - Floats{}; }
MOE_INLINE Words splat_word(std::uint32_t value) { return value + Words{}; }
MOE_INLINE Floats to_floats(Words value) { return __builtin_convertvector((Ints)value, Floats); }
MOE_INLINE Floats select(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

MOE_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(MOE_X86)
  return MOE_WIDE(fmadd_ps)(a, b, c);
#elif defined(MOE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `fma`, with the sum held to its register. Left to itself, GCC moves a tile's sums about and then
// spills them.
MOE_INLINE Floats fma_in_place(Floats a, Floats b, Floats sum) {
#if defined(MOE_AVX2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

MOE_INLINE Words load_halves(const char* from) {
#if defined(MOE_AVX512)
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif defined(MOE_AVX2)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<LaneHalves>(from), Words);
#endif
}

// Every second 16-bit value. The one after the last is left alone only where there are masks.
MOE_INLINE Words load_even_halves(const char* from) {
#if defined(MOE_AVX512)
  return (Words)_mm512_maskz_loadu_epi16(0x55555555, from);
#else
  return load<Words>(from) & 0xFFFF;
#endif
}

MOE_INLINE Words load_bytes(const char* from) {
#if defined(MOE_AVX512)
  return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(MOE_AVX2)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from)));
#else
  return __builtin_convertvector(load<LaneBytes>(from), Words) & 255;
#endif
}

MOE_INLINE Words load_signed_bytes(const char* from) {
#if defined(MOE_AVX512)
  return (Words)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(MOE_AVX2)
  return (Words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from)));
#else
  return __builtin_convertvector(load<LaneBytes>(from), Words);
#endif
}

MOE_INLINE Floats from_f16(LaneHalves halves) {
#if defined(MOE_AVX512)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(MOE_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(MOE_NEON)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Words bits = __builtin_convertvector(halves, Words), rest = bits & 0x7FFF;
  const Words rebias = (112u << 23) + ((Words)(rest >= 0x7C00) & (112u << 23));
  const Floats size =
      select(rest < 0x400, to_floats(rest) * 0x1p-24f, (Floats)((rest << 13) + rebias));
  return (Floats)((Words)size | (bits & 0x8000) << 16);
#endif
}

// To nearest, ties to even.
MOE_INLINE LaneHalves to_f16(Floats values) {
#if defined(MOE_X86)
  return (LaneHalves)MOE_WIDE(cvtps_ph)(values, 0);
#elif defined(MOE_NEON)
  return (LaneHalves)vcvt_f16_f32(values);
#else
  const Words rest = (Words)values & 0x7FFFFFFF;
  const Words small = (Words)((Floats)rest + 0.5f) - 0x3F000000;  // the sum does the rounding
  const Words normal = (rest - (112u << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
  const Words huge = 0x7C00 | ((Words)(rest > 0x7F800000) & 0x200);
  const Floats finite = select(rest < (113u << 23), (Floats)small, (Floats)normal);
  const Words size = (Words)select(rest >= (143u << 23), (Floats)huge, finite);
  return __builtin_convertvector(size | ((Words)values >> 16 & 0x8000), LaneHalves);
#endif
}

// Vector `v` of 16 pairs of E4M3 codes: one code of each pair, divided by 256. Moved to fp16's
// fields, subnormals come out right.
MOE_INLINE Floats from_e4m3_pairs(const char* pairs, int which, int v) {
#if defined(MOE_X86)
  const __m256i factors =
      _mm256_set1_epi16(which ? -0x8000 : 0x80);  // 128 for one, 0 for the other
  const __m256i shifted = _mm256_maddubs_epi16(factors, load<__m256i>(pairs));
  const __m256i halves = _mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000));
#endif
#if defined(MOE_AVX512)
  (void)v;
  return from_f16((LaneHalves)halves);
#elif defined(MOE_AVX2)
  if (v == 0) return from_f16((LaneHalves)_mm256_castsi256_si128(halves));
  // The upper half goes through memory, since the port that crosses lanes is the busy one.
  __m256i stored = halves;
  asm("" : "+m"(stored));
  return from_f16(load<LaneHalves>(reinterpret_cast<const char*>(&stored) + 16));
#else
  const LaneHalves both = load<LaneHalves>(pairs + 2 * v * kLanes), top = which ? both : both << 8;
  return from_f16((top & 0x8000) | (top >> 1 & 0x3F80));
#endif
}

// table[index] for bytes in 0..15. The table's 16 bytes repeat to fill the vector.
MOE_INLINE Words look_up(Words table, Words indices) {
#if defined(MOE_X86)
  return (Words)MOE_WIDE(shuffle_epi8)((Native)table, (Native)indices);
#elif defined(MOE_NEON)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  Bytes found;
  for (int i = 0; i < kVectorBytes; ++i) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (Words)found;
#endif
}

MOE_INLINE Words repeat_quad(std::uint32_t a, std::uint32_t b, std::uint32_t c, std::uint32_t d) {
#if defined(MOE_AVX512)
  return Words{a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
#elif defined(MOE_AVX2)
  return Words{a, b, c, d, a, b, c, d};
#else
  return Words{a, b, c, d};
#endif
}

MOE_INLINE LaneBytes low_bytes(Words words) {
#if defined(MOE_AVX512)
  return (LaneBytes)_mm512_cvtepi32_epi8((Native)words);
#elif defined(MOE_AVX2)
  const Words packed = look_up(words, splat_word(0x0C080400));
  return bits_as<LaneBytes>(std::uint64_t{packed[4]} << 32 | packed[0]);
#else
  return __builtin_convertvector(words, LaneBytes);
#endif
}

// Byte `which` of each lane at the top of that lane, over zeros.
MOE_INLINE Words top_byte(Words words, int which) {
  if (which == 0) return words << 24;
  if (which == 3) return words & 0xFF000000;
#if defined(MOE_X86) || defined(MOE_NEON)
  const std::uint32_t first = which << 24 | 0x808080, step = 4 << 24;  // index 0x80 gives zero
  return look_up(words, repeat_quad(first, first + step, first + 2 * step, first + 3 * step));
#else
  return words << (24 - 8 * which) & 0xFF000000;
#endif
}

// Within each quad of lanes, interleaves the first halves of a and b, or the second halves.
MOE_INLINE Words zip(Words a, Words b, bool second) {
#if defined(MOE_X86)
  return (Words)(second ? MOE_WIDE(unpackhi_epi32)((Native)a, (Native)b)
                        : MOE_WIDE(unpacklo_epi32)((Native)a, (Native)b));
#else
  return second ? Words{a[2], b[2], a[3], b[3]} : Words{a[0], b[0], a[1], b[1]};
#endif
}

// Each lane: the sum of its two 16-bit products.
MOE_INLINE Words dot_shorts(Words a, Words b) {
#if defined(MOE_X86)
  return (Words)MOE_WIDE(madd_epi16)((Native)a, (Native)b);
#else
  return (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) +
                 ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// Each 16-bit half: the sum of its two products of signed bytes. `b` holds no -128.
template <bool kFirstIsNotNegative>
MOE_INLINE UShorts dot_byte_pairs(Words a, Words b) {
#if defined(MOE_X86)
  if (kFirstIsNotNegative) return (UShorts)MOE_WIDE(maddubs_epi16)((Native)a, (Native)b);
#endif
#if defined(MOE_AVX512)
  const __m512i flipped =
      _mm512_mask_sub_epi8((Native)b, _mm512_movepi8_mask((Native)a), Native{}, (Native)b);
  return (UShorts)_mm512_maddubs_epi16(_mm512_abs_epi8((Native)a), flipped);
#elif defined(MOE_AVX2)
  return (UShorts)_mm256_maddubs_epi16(_mm256_abs_epi8((Native)a),
                                       _mm256_sign_epi8((Native)b, (Native)a));
#else
  const Shorts even = ((Shorts)((UShorts)a << 8) >> 8) * ((Shorts)((UShorts)b << 8) >> 8);
  return (UShorts)(even + ((Shorts)a >> 8) * ((Shorts)b >> 8));
#endif
}

#if defined(MOE_INT8_DOT)
constexpr bool kHasByteDot = true;
#else
constexpr bool kHasByteDot = false;
#endif
// Whether the first argument of `dot_bytes` is unsigned. The second is always signed.
#if defined(MOE_INT8_DOT) && defined(MOE_X86)
constexpr bool kByteDotIsUnsigned = true;
#else
constexpr bool kByteDotIsUnsigned = false;
#endif

// Each lane: `sum` plus its four products of bytes.
MOE_INLINE Words dot_bytes(Words a, Words b, Words sum) {
#if defined(MOE_INT8_DOT) && defined(MOE_AVX512)
  return (Words)_mm512_dpbusd_epi32((Native)sum, (Native)a, (Native)b);
#elif defined(MOE_INT8_DOT) && defined(MOE_AVX2)
  return (Words)_mm256_dpbusd_avx_epi32((Native)sum, (Native)a, (Native)b);
#elif defined(MOE_INT8_DOT)
  return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
  return sum + dot_shorts((Words)dot_byte_pairs<false>(a, b), splat_word(0x10001));
#endif
}

#if defined(MOE_I8MM)
// `sum` plus a0.b0, a0.b1, a1.b0 and a1.b1, where each half of a and of b is eight signed bytes.
MOE_INLINE Words dot_byte_halves(Words a, Words b, Words sum) {
  return (Words)vmmlaq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#endif

#if defined(MOE_BF16_DOT)
// Each lane: `sum` plus its two products of bf16 values.
MOE_INLINE Floats dot_bf16(Floats a, Floats b, Floats sum) {
#if defined(MOE_AVX512)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)b);
#endif
}
#endif

// Hides a value from the optimiser, which would otherwise keep more loads alive than there are
// registers.
template <class T>
MOE_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Has a sum ready in a register at this point. GCC would otherwise regroup integer additions, and
// spill the terms.
MOE_INLINE Words settled(Words sum) {
#if defined(MOE_AVX2)
  asm volatile("" : "+x"(sum));
#endif
  return sum;
}

// A tile that reads four streams and only waits for memory asks this far ahead, and leaves the
// rest to the hardware's prefetcher.
constexpr int kNearAhead = 8 * kLine;

MOE_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace moe::MOE_PATH
