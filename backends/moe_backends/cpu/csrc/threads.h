// torch's own OpenMP threads. Calling the runtime directly, and not through pragmas, keeps a
// compiler from bringing in a second runtime whose threads would compete with torch's.
#pragma once

#include "kernels.h"

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
void omp_set_num_threads(int threads);
}

namespace moe {

struct Worker {
  int index, count;  // the runtime may give fewer threads than were asked for

  void wait_for_all() const {
    if (count > 1) GOMP_barrier();
  }
  // This worker's share of `size` equal things is [first(size), last(size)).
  Index first(Index size) const { return size * index / count; }
  Index last(Index size) const { return size * (index + 1) / count; }
};

// `body` must not throw.
template <class Body>
void in_parallel(int threads, Body body) {
  if (threads <= 1) return body(Worker{0, 1});
  const auto enter = [](void* data) {
    (*static_cast<Body*>(data))(Worker{omp_get_thread_num(), omp_get_num_threads()});
  };
  GOMP_parallel(enter, &body, threads, 0);
}

}  // namespace moe
