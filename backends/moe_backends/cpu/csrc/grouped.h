// One projection of several experts, on rows that are sorted by slot. Backward passes use it.
#pragma once

#include <utility>
#include <vector>

#include "kernels.h"

namespace moe {

// Everything is contiguous.
struct GroupedCall {
  const char* x;
  Scalar x_type;
  float* y;
  const std::vector<std::pair<Index, Index>>& counts;  // a slot, and how many rows are its
  int threads;
};

// y = x W^T + bias
void run(const Linear& linear, const GroupedCall& call);
// y = x W. If x is bf16 and the path multiplies such values, W is rounded to bf16.
void run_transposed(const Linear& linear, const GroupedCall& call);

}  // namespace moe
