// The gradients of a layer's rows and routing weights. Gate and up are computed again.
#pragma once

#include "layer.h"

namespace moe {

// `call.y` gets the gradient of x, in fp32. `dy` has x's type. No matrix may transform its inputs.
void run_backward(const Experts& experts, const Call& call, const char* dy, float* dweights);

}  // namespace moe
