// The small steps between a model's products: RMS norms and rotary embeddings.
#pragma once

#include <initializer_list>

#include "rows.h"

namespace moe::MOE_PATH {

inline void normalize(const Norm& settings, const char* x, char* y) {
  const Norm n = settings;
  const int size = size_of(n.type);
  Floats squares = {};
  for (Index at = 0; at < n.size; at += kLanes) {
    const Floats values = load_floats(x + at * size, n.type, n.size - at);
    squares = fma(values, values, squares);
  }
  const float factor = 1 / __builtin_sqrtf(fold_lanes(squares, kAdd)[0] / n.size + n.epsilon);
  for (Index at = 0; at < n.size; at += kLanes) {
    Floats values = load_floats(x + at * size, n.type, n.size - at) * factor;
    if (n.rounds_twice) values = rounded_to(n.type, values);
    const Floats weights = load_floats(n.weight + at * size, n.type, n.size - at) + n.offset;
    store_floats(y + at * size, values * weights, n.type, n.size - at);
  }
}

inline void rotate(const Rotation& rotation) {
  const Rotation r = rotation;
  const Index half = r.size / 2, size = size_of(r.type);
  for (const Index start : {Index{0}, half}) {
    for (Index at = 0; at < half; at += kLanes) {
      const auto read = [&](const char* row, Index first) __attribute__((always_inline)) {
        return load_floats(row + (first + at) * size, r.type, half - at);
      };
      const Floats kept = rounded_to(r.type, read(r.x, start) * read(r.cos, start));
      const Floats turned = rounded_to(r.type, read(r.x, half - start) * read(r.sin, start));
      store_floats(r.y + (start + at) * size, start ? kept + turned : kept - turned, r.type,
                   half - at);
    }
  }
}

}  // namespace moe::MOE_PATH
