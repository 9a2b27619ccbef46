// The layers beside the experts. A linear layer is one expert's projection.
#pragma once

#include "kernels.h"

namespace moe {

// Contiguous rows in, and contiguous rows out.
struct DenseCall {
  const char* x;
  Scalar x_type;
  char* y;
  Scalar y_type;
  Index rows;
  int threads;
};

void run(const Linear& linear, const DenseCall& call);
void run(const Kernels& kernels, const Norm& norm, const char* x, char* y, Index rows, int threads);

// `first` is the first head of the first token. x and y are [tokens, heads, size]; the angles are
// [angle_rows, size], and start again after that many tokens.
void run(const Kernels& kernels, const Rotation& first, Index tokens, Index heads, Index angle_rows,
         int threads);

// Quantizes contiguous rows. False if a weight or a scale is not finite.
bool quantize(const Kernels& kernels, const Quantization& how, const char* weights, char* codes,
              char* scales, Index rows, int threads);

}  // namespace moe
