#include "block.h"

#include <cmath>

#include "workspace.h"

namespace moe {
namespace {

// The steps of a block each use the workspace, so what passes between them is kept apart.
thread_local Buffer between_steps;

// The shared expert's weighted output, in fp32.
void run_shared(const Block& block, DenseCall call, std::int32_t* slots, float* gates, float* out) {
  std::fill_n(slots, call.rows, 0);
  std::fill_n(gates, call.rows, 1.f);
  if (block.shared_gate) {
    call.y = reinterpret_cast<char*>(gates), call.y_type = Scalar::f32;
    run(*block.shared_gate, call);
    for (Index row = 0; row < call.rows; ++row) gates[row] = 1 / (1 + std::exp(-gates[row]));
  }
  run(*block.shared, {call.x, call.x_type, slots, gates, reinterpret_cast<char*>(out), Scalar::f32,
                      call.rows, 1, call.threads});
}

}  // namespace

void run(const Block& block, const DenseCall& call, std::int32_t* wanted_ids) {
  if (call.rows == 0) return;
  const Index size = block.experts.down.matrix.n, top_k = block.routing.top_k;
  const Index per_token = block.routing.experts + 2 * top_k + (block.shared ? size : 0);
  // A quarter of the usual run, since this memory comes on top of the workspace's.
  const Index step = tokens_per_run(call.rows, 4 * 4 * per_token);
  char* const memory = between_steps.reserve(4 * (step * per_token + kPanel));
  auto* const ids = reinterpret_cast<std::int32_t*>(memory);
  float* const weights = reinterpret_cast<float*>(ids + step * top_k);
  float* const logits = weights + step * top_k;
  float* const shared = block.shared ? logits + step * block.routing.experts : nullptr;

  for (Index first = 0; first < call.rows; first += step) {
    const char* x = call.x + first * size * size_of(call.x_type);
    const Index rows = least(step, call.rows - first);
    const DenseCall to_logits = {x,           call.x_type, reinterpret_cast<char*>(logits),
                                 Scalar::f32, rows,        call.threads};
    if (shared) run_shared(block, to_logits, ids, weights, shared);
    run(block.router, to_logits);
    route(block.routing, to_logits.y, Scalar::f32, rows, ids, weights, call.threads);
    if (wanted_ids) std::copy_n(ids, rows * top_k, wanted_ids + first * top_k);
    for (Index pair = 0; pair < rows * top_k; ++pair) ids[pair] -= block.first_expert;
    run(block.experts, {x, call.x_type, ids, weights, call.y + first * size * size_of(call.y_type),
                        call.y_type, rows, top_k, call.threads, shared});
  }
}

}  // namespace moe
