#include "route.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "threads.h"

namespace moe {
namespace {

constexpr Index kLogitsPerThread = 1024;  // fewer are not worth waking a thread for

// The indices of the `count` largest keys, largest first; among equals, the lower index first.
void find_best(const float* keys, Index size, Index count, std::int32_t* best) {
  for (Index i = 0; i < size; ++i) {
    Index place = least(i, count);
    for (; place > 0 && keys[i] > keys[best[place - 1]]; --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = i;
  }
}

class Router {
 public:
  explicit Router(const Routing& routing)
      : r_(routing),
        keys_(r_.experts),
        scores_(r_.experts),
        group_keys_(r_.groups),
        best_groups_(r_.groups) {}

  void route(const char* logits, Scalar type, std::int32_t* ids, float* weights) {
    for (Index e = 0; e < r_.experts; ++e) keys_[e] = load_float(logits + e * size_of(type), type);
    score();
    for (Index e = 0; e < r_.experts; ++e) {
      float key = keys_[e];
      if (r_.selection_bias)
        key = scores_[e] + r_.selection_bias[e];
      else if (r_.groups > 1)
        key = scores_[e];
      keys_[e] = std::isnan(key) ? -FLT_MAX : std::clamp(key, -FLT_MAX, FLT_MAX);
    }
    if (r_.groups > 1) drop_losing_groups();
    find_best(keys_.data(), r_.experts, r_.top_k, ids);
    float total = 0;
    for (Index i = 0; i < r_.top_k; ++i) total += scores_[ids[i]];
    const float divisor = r_.renormalize ? std::max(total + r_.norm_epsilon, r_.norm_floor) : 1;
    for (Index i = 0; i < r_.top_k; ++i) weights[i] = scores_[ids[i]] / divisor * r_.scaling_factor;
  }

 private:
  void score() {
    if (r_.scoring == Scoring::softmax) {
      const float top = *std::max_element(keys_.begin(), keys_.end());
      double total = 0;
      for (Index e = 0; e < r_.experts; ++e) total += scores_[e] = std::exp(keys_[e] - top);
      for (float& score : scores_) score /= float(total);
      return;
    }
    for (Index e = 0; e < r_.experts; ++e) {
      const float z = keys_[e];
      scores_[e] = r_.scoring == Scoring::sigmoid ? 1 / (1 + std::exp(-z))
                                                  : std::sqrt(z > 20 ? z : std::log1p(std::exp(z)));
    }
  }

  void drop_losing_groups() {
    const Index size = r_.experts / r_.groups;
    for (Index group = 0; group < r_.groups; ++group) {
      const float* keys = &keys_[group * size];
      std::int32_t best[2];
      find_best(keys, size, r_.ranks_groups_by_two ? 2 : 1, best);
      group_keys_[group] = keys[best[0]] + (r_.ranks_groups_by_two ? keys[best[1]] : 0);
    }
    find_best(group_keys_.data(), r_.groups, r_.groups, best_groups_.data());
    for (Index rank = r_.kept_groups; rank < r_.groups; ++rank) {
      std::fill_n(&keys_[best_groups_[rank] * size], size, -INFINITY);
    }
  }

  const Routing& r_;
  std::vector<float> keys_, scores_, group_keys_;
  std::vector<std::int32_t> best_groups_;
};

void check(const Routing& r) {
  if (r.groups < 1 || r.experts % r.groups || r.kept_groups < 1 || r.kept_groups > r.groups) {
    throw std::invalid_argument("the experts do not form these groups");
  }
  const Index size = r.experts / r.groups;
  if (r.top_k < 1 || r.top_k > r.kept_groups * size) {
    throw std::invalid_argument("top_k must be between 1 and the number of experts in play");
  }
  if (r.groups > 1 && r.ranks_groups_by_two && size < 2) {
    throw std::invalid_argument("groups that are ranked by their two best need two experts each");
  }
}

}  // namespace

void route(const Routing& routing, const char* logits, Scalar type, Index tokens, std::int32_t* ids,
           float* weights, int threads) {
  check(routing);
  threads =
      std::clamp<Index>(least(tokens, tokens * routing.experts / kLogitsPerThread), 1, threads);
  std::vector<Router> routers(threads, Router(routing));
  in_parallel(threads, [&](Worker worker) {
    for (Index token = worker.first(tokens); token < worker.last(tokens); ++token) {
      routers[worker.index].route(logits + token * routing.experts * size_of(type), type,
                                  ids + token * routing.top_k, weights + token * routing.top_k);
    }
  });
}

}  // namespace moe
