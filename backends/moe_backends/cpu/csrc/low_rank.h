// A LoRA adapter's two thin products, for one row.
#pragma once

#include "rows.h"

namespace moe::MOE_PATH {

// Up to a vector of a factor's row. If `kIsDense`, rows are contiguous and whole vectors.
template <Scalar kType, bool kIsDense>
MOE_INLINE Floats load_factor(const char* row, Index step, Index first, Index size) {
  if (kIsDense) return load_floats(row + first * size_of(kType), kType);
  if (step == size_of(kType)) return load_floats(row + first * step, kType, size - first);
  char gathered[kVectorBytes] = {};
  for (Index i = 0; i < least(kLanes, size - first); ++i)
    std::memcpy(gathered + i * size_of(kType), row + (first + i) * step, size_of(kType));
  return load_floats(gathered, kType);
}

// kRanks of the factors' rows, from `first` on. The same bytes of the next factors are fetched.
template <Scalar kType, bool kIsDense, int kRanks>
MOE_INLINE void add_ranks(const LowRankProduct job, Index first) {
  const LowRank f = *job.factors;
  const Index inputs = job.inputs, outputs = job.outputs;
  const char* a = f.a[job.index] + first * f.a_rank_step;
  const char* b = f.b[job.index] + first * f.b_rank_step;
  const auto ask = [](std::uintptr_t& ahead) __attribute__((always_inline)) {
    constexpr int kBytes = kRanks * kLanes * size_of(kType);
    MOE_UNROLL
    for (int i = 0; i < kBytes; i += kLine) prefetch(ahead + i);
    ahead += kBytes;
  };
  const auto start_of = [&](PerSlot next, Index step) {
    return reinterpret_cast<std::uintptr_t>(next.data) + job.next_index * next.stride + first * step;
  };
  Floats sums[kRanks] = {};
  std::uintptr_t ahead = start_of(job.next->a, job.next->a_rank_step);
  for (Index k = 0; k < inputs; k += kLanes) {
    ask(ahead);
    const Floats x =
        load_floats(job.x + k * size_of(job.x_type), job.x_type, kIsDense ? kLanes : inputs - k);
    MOE_UNROLL
    for (int j = 0; j < kRanks; ++j) {
      sums[j] =
          fma(load_factor<kType, kIsDense>(a + j * f.a_rank_step, f.a_step, k, inputs), x, sums[j]);
    }
  }
  MOE_UNROLL
  for (int j = 0; j < kRanks; ++j) sums[j] = splat(fold_lanes(sums[j], kAdd)[0] * f.scale);
  ahead = start_of(job.next->b, job.next->b_rank_step);
  for (Index n = 0; n < outputs; n += kLanes) {
    ask(ahead);
    Floats out = load<Floats>(job.out + n);
    MOE_UNROLL
    for (int j = 0; j < kRanks; ++j) {
      out = fma(load_factor<kType, kIsDense>(b + j * f.b_rank_step, f.b_step, n, outputs), sums[j],
                out);
    }
    store(job.out + n, out);
  }
}

template <Scalar kType = Scalar::f32>
void add_low_rank(const LowRankProduct& job) {
  const LowRank& f = *job.factors;
  if constexpr (kType != Scalar::f16) {
    if (f.type != kType) return add_low_rank<static_cast<Scalar>(int(kType) + 1)>(job);
  }
  const bool is_dense = f.a_step == size_of(kType) && f.b_step == size_of(kType) &&
                        (job.inputs | job.outputs) % kLanes == 0;
  Index first = 0;
  for (; is_dense && first + 8 <= f.rank; first += 8) add_ranks<kType, true, 8>(job, first);
  for (; first + 4 <= f.rank; first += 4) add_ranks<kType, false, 4>(job, first);
  for (; first < f.rank; ++first) add_ranks<kType, false, 1>(job, first);
}

}  // namespace moe::MOE_PATH
