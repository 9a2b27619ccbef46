// Top-k routing, as moe_contracts.RoutingSpec defines it.
#pragma once

#include "kernels.h"

namespace moe {

enum class Scoring { softmax, sigmoid, sqrt_softplus };

struct Routing {
  Index experts, top_k;
  Scoring scoring;
  bool renormalize;
  float norm_epsilon, norm_floor, scaling_factor;
  const float* selection_bias;  // may be null
  Index groups, kept_groups;
  bool ranks_groups_by_two;
};

// Throws std::invalid_argument if the sizes do not fit together.
void route(const Routing& routing, const char* logits, Scalar type, Index tokens, std::int32_t* ids,
           float* weights, int threads);

}  // namespace moe
