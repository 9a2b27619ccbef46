// Borrowed weights whose inputs are contiguous, as most models store them, multiplied where they
// lie: each output is a dot product along its row.
//
// Each lane keeps its own chain of operations, and the lanes are added in a fixed order. So here
// too an output's bits depend neither on the batch nor on the threads.
#pragma once

#include "codecs.h"
#include "rows.h"

namespace moe::MOE_PATH {

constexpr int kDotRows = kRegisters * 3 / 4 / kTaskPanels;
// Inputs in one turn of the loop, and in one sum. Both are part of the arithmetic.
constexpr int kDotRound = 32, kLongestDot = 1024;

// A few rows against the same column of each of a task's panels.
struct DotTile {
  const char* weights[kTaskPanels];  // the last is repeated where `panels` are fewer
  int panels;
  const char* const* rows;
  Index first_input, inputs;
  float gain;
  float* out;
  Index out_stride;
  // Weights to prefetch: each round moves `ahead_step` bytes along each panel.
  std::uintptr_t ahead;
  Index ahead_stride, ahead_step;
};

// In each quad of lanes: a0 + a2, b0 + b2, a1 + a3, b1 + b3.
MOE_INLINE Floats fold(Floats a, Floats b) {
  return (Floats)zip((Words)a, (Words)b, false) + (Floats)zip((Words)a, (Words)b, true);
}

// Adds the lanes of each panel's sum to its output.
MOE_INLINE void add_lanes(const Floats* sums, int panels, float gain, float* out) {
  typedef float Quad __attribute__((vector_size(16)));
  const Floats quads = fold(fold(sums[0], sums[2]), fold(sums[1], sums[3]));
  Quad totals = load<Quad>(&quads);
  for (int at = 16; at < kVectorBytes; at += 16)
    totals += load<Quad>(reinterpret_cast<const char*>(&quads) + at);
  MOE_UNROLL
  for (int p = 0; p < kTaskPanels; ++p) {
    if (p < panels) out[p * kPanel] += totals[p] * gain;
  }
}

template <class C>
struct Dots {
  static constexpr Scalar kType = C::kCodec == Codec::f32    ? Scalar::f32
                                  : C::kCodec == Codec::bf16 ? Scalar::bf16
                                                             : Scalar::f16;
  static constexpr int kSize = size_of(kType), kInputSize = operand_bytes(C::kOperand, 1);
  // For a bf16 dot product, pairs pass through as 32-bit values.
  static constexpr Scalar kLoadedAs = C::kOperand == Operand::bf16 ? Scalar::f32 : kType;

  template <int M = kDotRows>
  static MOE_INLINE void run(const DotTile& tile, int rows) {
    if constexpr (M > 1) {
      if (rows < M) return run<M - 1>(tile, rows);
    }
    const Index whole = tile.inputs / kDotRound * kDotRound;
    for (Index k = 0; k < whole; k += kLongestDot)
      add_sum<M>(tile, k, least(kLongestDot, whole - k));
    if (whole < tile.inputs) add_rest<M>(tile, whole, tile.inputs - whole);
  }

  // Rewrites a tile's weights, which are whole rounds, as fp32 at `to`.
  static MOE_INLINE void widen(DotTile& tile, float (&to)[kTaskPanels][kLongestDot + kPanel]) {
    const Index inputs = tile.inputs;
    for (int p = 0; p < kTaskPanels; ++p) {
      const char* from = tile.weights[p];
      MOE_UNROLL
      for (Index k = 0; k < inputs; k += kLanes)
        store(&to[p][k], load_floats(from + k * kSize, kType));
      tile.weights[p] = reinterpret_cast<const char*>(to[p]);
    }
  }

 private:
  template <int M>
  __attribute__((noinline)) static void add_sum(const DotTile& t, Index first, Index inputs) {
    const char *weights[kTaskPanels], *rows[M];
    Floats sums[M][kTaskPanels];
    MOE_UNROLL
    for (int p = 0; p < kTaskPanels; ++p) weights[p] = t.weights[p] + first * kSize;
    MOE_UNROLL
    for (int m = 0; m < M; ++m) {
      rows[m] = t.rows[m] + (t.first_input + first) * kInputSize;
      MOE_UNROLL
      for (int p = 0; p < kTaskPanels; ++p) sums[m][p] = Floats{};
    }
    const Index ahead_stride = t.ahead_stride, ahead_step = t.ahead_step;
    std::uintptr_t ahead = t.ahead + first / kDotRound * ahead_step;
    Index k = 0;
    do {
      MOE_UNROLL
      for (int p = 0; p < kTaskPanels; ++p) prefetch(ahead + p * ahead_stride);
      MOE_UNROLL
      for (int at = 0; at < kDotRound; at += kVectorBytes / kInputSize) {
        Floats x[M];
        MOE_UNROLL
        for (int m = 0; m < M; ++m)
          x[m] = (Floats)settled(load<Words>(rows[m] + (k + at) * kInputSize));
        MOE_UNROLL
        for (int p = 0; p < kTaskPanels; ++p) {
          const Floats w = load_floats(weights[p] + (k + at) * kSize, kLoadedAs);
          MOE_UNROLL
          for (int m = 0; m < M; ++m) sums[m][p] = C::accumulate(w, x[m], sums[m][p]);
        }
      }
      ahead += ahead_step;
    } while ((k += kDotRound) < inputs);
    // Through memory, or what follows would cost the loop its registers.
    Floats stored[M][kTaskPanels];
    MOE_UNROLL
    for (int m = 0; m < M; ++m) {
      MOE_UNROLL
      for (int p = 0; p < kTaskPanels; ++p) stored[m][p] = sums[m][p];
    }
    for (int m = 0; m < M; ++m)
      add_lanes(opaque(stored[m]), t.panels, t.gain, t.out + m * t.out_stride);
  }

  // No load may reach past the end of a row, so what is left of a round is copied.
  template <int M>
  static void add_rest(DotTile tile, Index first, Index inputs) {
    char weights[kTaskPanels][kDotRound * kSize] = {}, copies[M][kDotRound * kInputSize] = {};
    const char* rows[M];
    for (int p = 0; p < kTaskPanels; ++p) {
      std::memcpy(weights[p], tile.weights[p] + first * kSize, inputs * kSize);
      tile.weights[p] = weights[p];
    }
    for (int m = 0; m < M; ++m) {
      const char* from = tile.rows[m] + (tile.first_input + first) * kInputSize;
      std::memcpy(copies[m], from, inputs * kInputSize);
      rows[m] = copies[m];
    }
    tile.rows = rows, tile.first_input = 0;
    add_sum<M>(tile, 0, kDotRound);
  }
};

// All the rows, in near-equal tiles that share out the prefetching.
template <class C>
MOE_INLINE void run_dot_tiles(DotTile& tile, int rows, int tiles) {
  const int ahead_bytes = tile.inputs / kDotRound * tile.ahead_step;
  for (; tiles; --tiles) {
    const int height = (rows + tiles - 1) / tiles;
    Dots<C>::run(tile, height);
    tile.rows += height, tile.out += height * tile.out_stride, rows -= height;
    tile.ahead += ahead_bytes;
  }
}

// Adds one task's product to its output.
template <class C>
void add_dots(const Product& product, float gain) {
  constexpr int kSize = Dots<C>::kSize;
  const Matrix& m = *product.matrix;
  const Index outputs = least(product.panels * kPanel, m.n - product.first_panel * kPanel);
  const int tiles = ceil_div(product.num_rows, kDotRows);
  // Several tiles take turns at a stretch that stays in the cache, and prefetch the next one.
  const Index stretch = tiles == 1 ? m.k : kLongestDot;
  alignas(kLine) float widened[kTaskPanels][kLongestDot + kPanel];
  DotTile tile;
  tile.gain = gain, tile.out_stride = product.out_stride;
  tile.ahead_stride = m.panel_stride, tile.ahead_step = ceil_div(kDotRound * kSize, tiles);
  for (Index k = 0; k < m.k; k += stretch) {
    tile.first_input = k, tile.inputs = least(stretch, m.k - k);
    const std::uintptr_t here = m.address(product.slot, product.first_panel) + k * kSize;
    const std::uintptr_t next = tiles == 1          ? here + kNearAhead
                                : k + stretch < m.k ? here + stretch * kSize
                                                    : product.next;
    for (int column = 0; column < least(kPanel, outputs); ++column) {
      tile.panels = ceil_div(outputs - column, kPanel);
      for (int p = 0; p < kTaskPanels; ++p) {
        const Index offset = least(p, tile.panels - 1) * m.panel_stride + column * m.n_step;
        tile.weights[p] = reinterpret_cast<const char*>(here + offset);
      }
      tile.rows = product.rows, tile.out = product.out + column;
      tile.ahead = next + column * m.n_step;
      if constexpr (Dots<C>::kLoadedAs != Scalar::f32) {
        if (tiles > 3 && tile.inputs % kDotRound == 0) {  // widening once pays
          Dots<C>::widen(tile, widened);
          run_dot_tiles<F32>(tile, product.num_rows, tiles);
          continue;
        }
      }
      run_dot_tiles<C>(tile, product.num_rows, tiles);
    }
  }
}

}  // namespace moe::MOE_PATH
