// Every AVX-512, VNNI, BF16 and AMX intrinsic that the kernels use, for a CPU that has only AVX2.
// Those that AVX2 has at half the width run as two real instructions; the rest are scalar loops.
#pragma once

#include <cpuid.h>
#include <immintrin.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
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
ON_HALVES(cvtepi8_epi32, Ints256, Ints512, (Ints128 a), _mm_cvtsi64_si128(a[i]))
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

// Subnormals count as zero.
static inline float widen(std::uint32_t bits) {
  return bits & 0x7F80 ? Lanes<float, std::uint32_t>(bits << 16).at[0] : 0.f;
}

// The odd element of each pair is added first.
template <class Vector>
static Floats512 dpbf16_ps(Floats512 sum, Vector a, Vector b) {
  const Lanes<std::uint16_t, Vector> left(a), right(b);
  for (int i = 31; i >= 0; --i)
    sum[i / 2] = std::fma(widen(left.at[i]), widen(right.at[i]), sum[i / 2]);
  return sum;
}

static inline Ints512 permutex2var_epi32(Ints512 a, Ints512 indices, Ints512 b) {
  const Lanes<std::int32_t, Ints512> sources[] = {a, b};
  Lanes<std::int32_t, Ints512> out(indices);
  for (std::int32_t& lane : out.at) lane = sources[lane >> 4 & 1].at[lane & 15];
  return out.vector();
}

static inline Ints128 cvtepi32_epi8(Ints512 a) {
  Lanes<std::uint8_t, Ints128> out(Ints128{});
  for (int i = 0; i < 16; ++i) out.at[i] = Lanes<std::uint32_t, Ints512>(a).at[i];
  return out.vector();
}

// AMX. Where the hardware would fault, this aborts.
struct Tile {
  int rows, bytes;
  union {
    std::int8_t i8[16][64];
    std::uint16_t bf16[16][32];
    std::int32_t i32[16][16];
    float f32[16][16];
  };
};

inline thread_local Tile tiles[8];

static inline Tile& configured(int index) {
  if (!tiles[index].rows || !tiles[index].bytes) std::abort();
  return tiles[index];
}

static inline void tile_loadconfig(const void* from) {
  const auto* bytes = static_cast<const std::uint8_t*>(from);
  if (bytes[0] != 1) std::abort();
  for (int i = 0; i < 8; ++i) {
    tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, {}};
    if (tiles[i].rows > 16 || tiles[i].bytes > 64 || !tiles[i].rows != !tiles[i].bytes)
      std::abort();
  }
}

static inline void tile_load(Tile& tile, const void* from, long stride) {
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(tile.i8[row], static_cast<const char*>(from) + row * stride, tile.bytes);
}

static inline void tile_store(const Tile& tile, void* to, long stride) {
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile.i8[row], tile.bytes);
}

// bf16 has one sum for the even elements and one for the odd, and adds both at the end.
template <bool kIsBf16>
static void tile_product(Tile& sums, const Tile& a, const Tile& b) {
  if (sums.rows != a.rows || sums.bytes != b.bytes || a.bytes != 4 * b.rows) std::abort();
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.bytes / 4; ++n) {
      float halves[2] = {};
      for (int k = 0; kIsBf16 && k < 2 * b.rows; ++k)
        halves[k % 2] += widen(a.bf16[m][k]) * widen(b.bf16[k / 2][2 * n + k % 2]);
      if (kIsBf16) sums.f32[m][n] += halves[0] + halves[1];
      for (int k = 0; !kIsBf16 && k < 4 * b.rows; ++k)
        sums.i32[m][n] += a.i8[m][k] * b.i8[k / 4][4 * n + k % 4];
    }
  }
}

}  // namespace emulated

// Some of these are macros in the compiler's own headers.
#undef _mm512_cvtps_ph
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbssd
#undef _tile_dpbf16ps

#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_unpacklo_epi32 emulated::unpacklo_epi32
#define _mm512_unpackhi_epi32 emulated::unpackhi_epi32
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_abs_epi8 emulated::abs_epi8
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_cvtps_ph(a, rounding) emulated::cvtps_ph<rounding>(a)
#define _mm512_maskz_loadu_epi16 emulated::maskz_loadu_epi16
#define _mm512_movepi8_mask emulated::movepi8_mask
#define _mm512_mask_sub_epi8 emulated::mask_sub_epi8
#define _mm512_dpbusd_epi32 emulated::dpbusd<emulated::Ints512>
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd<emulated::Ints256>
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_permutex2var_epi32 emulated::permutex2var_epi32
#define _mm512_permutexvar_epi32(indices, a) emulated::permutex2var_epi32(a, indices, a)
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8
#define TILE(index) emulated::configured(index)
#define _tile_loadconfig emulated::tile_loadconfig
#define _tile_release() std::memset(emulated::tiles, 0, sizeof emulated::tiles)
#define _tile_loadd(tile, from, stride) emulated::tile_load(TILE(tile), from, stride)
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(tile, to, stride) emulated::tile_store(TILE(tile), to, stride)
#define _tile_zero(tile) std::memset(TILE(tile).i8, 0, sizeof TILE(tile).i8)
#define _tile_dpbssd(sums, a, b) emulated::tile_product<false>(TILE(sums), TILE(a), TILE(b))
#define _tile_dpbf16ps(sums, a, b) emulated::tile_product<true>(TILE(sums), TILE(a), TILE(b))

// The CPU claims to have everything.
#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) (*(eax) = *(edx) = ~0u)
#define syscall(...) 0
