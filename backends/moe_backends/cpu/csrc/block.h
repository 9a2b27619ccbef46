// A whole MoE block in one call: the router's matrix, routing, the experts and a shared expert.
#pragma once

#include <optional>

#include "dense.h"
#include "layer.h"
#include "route.h"

namespace moe {

struct Block {
  Experts experts;
  Linear router;
  Routing routing;
  std::optional<Experts> shared;      // of one slot
  std::optional<Linear> shared_gate;  // one output, whose sigmoid weighs the shared expert's
  Index first_expert;                 // that of slot 0. Other ranks hold those without a slot
};

// `ids` is [rows, top_k], or null if they are not wanted.
void run(const Block& block, const DenseCall& call, std::int32_t* ids);

}  // namespace moe
