// A LoRA adapter's two thin products, for one row.
#pragma once

#include "rows.h"

namespace moe::MOE_PATH {

// Up to a vector of a factor's row.
template <Scalar kType>
MOE_INLINE Floats load_factor(const char* row, Index step, Index first, Index size) {
  if (step == size_of(kType)) return load_floats(row + first * step, kType, size - first);
  char gathered[kVectorBytes] = {};
  for (Index i = 0; i < least(kLanes, size - first); ++i)
    std::memcpy(gathered + i * size_of(kType), row + (first + i) * step, size_of(kType));
  return load_floats(gathered, kType);
}

// kRanks of the factors' rows, from `first` on. While one factor is read, the other is fetched.
template <Scalar kType, int kRanks>
MOE_INLINE void add_ranks(const LowRankProduct& job, Index first) {
  const LowRank f = *job.factors;
  const Index inputs = job.inputs, outputs = job.outputs;
  const char* a = f.a[job.index] + first * f.a_rank_step;
  const char* b = f.b[job.index] + first * f.b_rank_step;
  const auto ask = [](const char* start, Index at) __attribute__((always_inline)) {
    constexpr int kBytes = kRanks * kLanes * size_of(kType);
    MOE_UNROLL
    for (int i = 0; i < kBytes; i += kLine)
      prefetch(reinterpret_cast<std::uintptr_t>(start) + at * kRanks * size_of(kType) + i);
  };
  Floats sums[kRanks] = {};
  for (Index k = 0; k < inputs; k += kLanes) {
    if (k < outputs) ask(b, k);
    const Floats x = load_floats(job.x + k * size_of(job.x_type), job.x_type, inputs - k);
    MOE_UNROLL
    for (int j = 0; j < kRanks; ++j)
      sums[j] = fma(load_factor<kType>(a + j * f.a_rank_step, f.a_step, k, inputs), x, sums[j]);
  }
  MOE_UNROLL
  for (int j = 0; j < kRanks; ++j) sums[j] = splat(fold_lanes(sums[j], kAdd)[0] * f.scale);
  for (Index n = 0; n < outputs; n += kLanes) {
    if (first + kRanks < f.rank && n < inputs) ask(a + kRanks * f.a_rank_step, n);
    Floats out = load<Floats>(job.out + n);
    MOE_UNROLL
    for (int j = 0; j < kRanks; ++j)
      out = fma(load_factor<kType>(b + j * f.b_rank_step, f.b_step, n, outputs), sums[j], out);
    store(job.out + n, out);
  }
}

template <Scalar kType = Scalar::f32>
void add_low_rank(const LowRankProduct& job) {
  if constexpr (kType != Scalar::f16) {
    if (job.factors->type != kType) return add_low_rank<static_cast<Scalar>(int(kType) + 1)>(job);
  }
  Index first = 0;
  for (; first + 8 <= job.factors->rank; first += 8) add_ranks<kType, 8>(job, first);
  for (; first < job.factors->rank; ++first) add_ranks<kType, 1>(job, first);
}

}  // namespace moe::MOE_PATH
