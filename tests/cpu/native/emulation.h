// Every AVX-512, VNNI and BF16 intrinsic that the kernels use, for a CPU that has only AVX2.
// Those that AVX2 has at half the width run as two real instructions; the rest are scalar loops.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

template <class Element, class Vector>
struct Lanes {
  static constexpr int kCount = sizeof(Vector) / sizeof(Element);
  Element at[kCount];
  Lanes(const Vector& vector) { std::memcpy(at, &vector, sizeof at); }
  Vector vector() const {
    Vector result;
    std::memcpy(&result, at, sizeof at);
    return result;
  }
};

#define ON_HALVES(name, Half, Whole, parameters, ...)                   \
  static inline Whole name parameters {                                 \
    Lanes<Half, Whole> out(Whole{});                                    \
    for (int i = 0; i < 2; ++i) out.at[i] = _mm256_##name(__VA_ARGS__); \
    return out.vector();                                                \
  }
#define HALF(Half, value) Lanes<Half, decltype(value)>(value).at[i]
#define BINARY(name) \
  ON_HALVES(name, Ints256, Ints512, (Ints512 a, Ints512 b), HALF(Ints256, a), HALF(Ints256, b))

typedef long long Ints128 __attribute__((vector_size(16)));
typedef long long Ints256 __attribute__((vector_size(32)));
typedef long long Ints512 __attribute__((vector_size(64)));
typedef float Floats256 __attribute__((vector_size(32)));
typedef float Floats512 __attribute__((vector_size(64)));

BINARY(shuffle_epi8)
BINARY(unpacklo_epi32)
BINARY(unpackhi_epi32)
BINARY(madd_epi16)
BINARY(maddubs_epi16)
ON_HALVES(abs_epi8, Ints256, Ints512, (Ints512 a), HALF(Ints256, a))
ON_HALVES(cvtepu16_epi32, Ints256, Ints512, (Ints256 a), HALF(Ints128, a))
ON_HALVES(cvtepu8_epi32, Ints256, Ints512, (Ints128 a), _mm_cvtsi64_si128(a[i]))
ON_HALVES(cvtph_ps, Floats256, Floats512, (Ints256 a), HALF(Ints128, a))
ON_HALVES(fmadd_ps, Floats256, Floats512, (Floats512 a, Floats512 b, Floats512 c),
          HALF(Floats256, a), HALF(Floats256, b), HALF(Floats256, c))

template <int kRounding>
static inline Ints256 cvtps_ph(Floats512 a) {
  Lanes<Ints128, Ints256> out(Ints256{});
  for (int i = 0; i < 2; ++i) {
    const Floats256 half = HALF(Floats256, a);
    out.at[i] = _mm256_cvtps_ph(half, kRounding);
  }
  return out.vector();
}

static inline Ints512 maskz_loadu_epi16(std::uint32_t mask, const char* from) {
  Lanes<std::uint16_t, Ints512> out(Ints512{});
  for (int i = 0; i < 32; ++i) {
    if (mask >> i & 1) std::memcpy(&out.at[i], from + 2 * i, 2);
  }
  return out.vector();
}

static inline std::uint64_t movepi8_mask(Ints512 a) {
  const Lanes<std::int8_t, Ints512> bytes(a);
  std::uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= std::uint64_t{bytes.at[i] < 0} << i;
  return mask;
}

static inline Ints512 mask_sub_epi8(Ints512 kept, std::uint64_t mask, Ints512 a, Ints512 b) {
  Lanes<std::uint8_t, Ints512> out(kept), left(a), right(b);
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) out.at[i] = left.at[i] - right.at[i];
  }
  return out.vector();
}

template <class Vector>
static Vector dpbusd(Vector sum, Vector a, Vector b) {
  Lanes<std::int32_t, Vector> out(sum);
  const Lanes<std::uint8_t, Vector> left(a);
  const Lanes<std::int8_t, Vector> right(b);
  for (int i = 0; i < left.kCount; ++i) out.at[i / 4] += left.at[i] * right.at[i];
  return out.vector();
}

// The odd element of each pair is added first. Subnormal inputs count as zero.
template <class Vector>
static Floats512 dpbf16_ps(Floats512 sum, Vector a, Vector b) {
  const auto widen = [](std::uint32_t bits) {
    return bits & 0x7F80 ? Lanes<float, std::uint32_t>(bits << 16).at[0] : 0.f;
  };
  const Lanes<std::uint16_t, Vector> left(a), right(b);
  for (int i = 31; i >= 0; --i)
    sum[i / 2] = std::fma(widen(left.at[i]), widen(right.at[i]), sum[i / 2]);
  return sum;
}

}  // namespace emulated

// Some of these are macros in the compiler's own headers.
#undef _mm512_cvtps_ph

#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_unpacklo_epi32 emulated::unpacklo_epi32
#define _mm512_unpackhi_epi32 emulated::unpackhi_epi32
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_abs_epi8 emulated::abs_epi8
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_cvtps_ph(a, rounding) emulated::cvtps_ph<rounding>(a)
#define _mm512_maskz_loadu_epi16 emulated::maskz_loadu_epi16
#define _mm512_movepi8_mask emulated::movepi8_mask
#define _mm512_mask_sub_epi8 emulated::mask_sub_epi8
#define _mm512_dpbusd_epi32 emulated::dpbusd<emulated::Ints512>
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd<emulated::Ints256>
#define _mm512_dpbf16_ps emulated::dpbf16_ps

// The CPU claims to have everything.
#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) (*(eax) = ~0u)
