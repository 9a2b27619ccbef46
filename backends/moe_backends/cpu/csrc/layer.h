// The whole expert layer: sort, both products, activation and weighted sum.
#pragma once

#include "kernels.h"

namespace moe {

// What a calling thread keeps between calls, unless a single token needs more.
constexpr Index kScratchBytes = Index{64} << 20;

struct Experts {
  const Kernels* kernels;
  Codec codec;
  Operand operand;
  Activation activation;
  Index slots;
  Matrix gate, up, down;  // `up` is unused if the activation has no gate
};

// Everything is contiguous.
struct Call {
  const char* x;
  Scalar x_type;
  const std::int32_t* ids;  // one that is not a slot adds nothing
  const float* weights;
  char* y;
  Scalar y_type;
  Index tokens, top_k;
  int threads;
};

void run(const Experts& experts, const Call& call);

// The scratch memory that the calling thread holds now.
Index scratch_bytes();

}  // namespace moe
