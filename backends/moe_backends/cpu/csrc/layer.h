// The whole expert layer: sort, both products, activation and weighted sum.
#pragma once

#include "kernels.h"

namespace moe {

struct Experts {
  Activation activation;
  Index slots;
  Linear gate, up, down;  // `up` is unused if the activation has no gate
};

struct Adapter {
  LowRank gate, up, down;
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
  const float* addend = nullptr;  // [tokens, H] and a panel to spare; added before rounding
  const Adapter* adapters = nullptr;
  const std::int32_t* adapter_ids = nullptr;  // for each token; a negative one is none
  const Index* factors_of_slot = nullptr;     // its place along the factors' first axis
};

void run(const Experts& experts, const Call& call);

}  // namespace moe
