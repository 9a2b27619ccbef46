// The innermost loops: M rows against P panels, over one stretch of inputs.
//
// Every output is its own chain of operations, in the order of the inputs. So its bits do not
// depend on M or P, and thus neither on the batch nor on the threads.
#pragma once

#include "codecs.h"

namespace moe::MOE_PATH {

struct Tile {
  const char* weights;
  Index panel_stride;
  const char* const* rows;
  Index row_offset;  // bytes
  int lines, lines_per_sum;
  const float* scales;         // for the first sum
  const std::uint32_t* zeros;  // likewise
  int table_step;              // from one sum's scales or zeros to the next one's
  float* out;
  Index out_stride;
  // Weights to prefetch: each line of work moves `ahead_step` bytes along each of a few streams.
  std::uintptr_t ahead;
  Index ahead_stride, ahead_step;

  MOE_INLINE void skip_panels(int count) {
    weights += count * panel_stride;
    scales += count * kPanel, zeros += count * kPanel, out += count * kPanel;
  }
};

// Even a tile of one panel asks for two streams, which memory serves faster than one.
constexpr int prefetched_streams(int panels) { return panels < 2 ? 2 : panels; }

template <int P>
MOE_INLINE void prefetch_ahead(const Tile& t, std::uintptr_t& ahead) {
  constexpr int kStreams = prefetched_streams(P);
  MOE_UNROLL
  for (int p = 0; p < kStreams; ++p) prefetch(ahead + p * t.ahead_stride);
  ahead += t.ahead_step;
}

MOE_INLINE void add_scaled(float* out, Floats sum, Floats scale) {
  store(out, fma(sum, scale, load<Floats>(out)));
}

template <class C>
struct FloatTile : C {
  template <int M, int P>
  __attribute__((noinline)) static void run(const Tile& tile) {
    constexpr int V = P * kPanelVectors, kStepBytes = 4 * C::kWays;
    const Tile t = tile;
    const char* rows[M];
    MOE_UNROLL
    for (int m = 0; m < M; ++m) rows[m] = t.rows[m] + t.row_offset;
    const char* place = t.weights;
    std::uintptr_t ahead = t.ahead;
    Index at = 0;
    for (int first = 0, group = 0; first < t.lines;
         first += t.lines_per_sum, group += t.table_step) {
      const auto* zeros = reinterpret_cast<const char*>(t.zeros + group);
      Floats sums[M][V];
      MOE_UNROLL
      for (int m = 0; m < M; ++m) {
        MOE_UNROLL
        for (int v = 0; v < V; ++v) sums[m][v] = Floats{};
      }
      const char* const end = place + least(t.lines_per_sum, t.lines - first) * kLine;
      const auto add_line = [&](int i) __attribute__((always_inline)) {
        MOE_UNROLL
        for (int step = 0; step < C::kSteps; ++step) {
          if (step) place = opaque(place);
          add_step<M, V>(place + i * kLine, t.panel_stride, step, zeros, rows,
                         at + (i * C::kSteps + step) * kStepBytes, sums);
        }
      };
      const auto advance = [&](int lines) __attribute__((always_inline)) {
        at += lines * C::kSteps * kStepBytes, place += lines * kLine;
      };
      // These lines are so short that counting them and prefetching would weigh on each.
      if constexpr (P == 1 && kRegisters == 16 && C::kSteps * C::kWays <= 2) {
        for (const char* const last = end - 3 * kLine; place < last; advance(4)) {
          MOE_UNROLL
          for (int i = 0; i < 4; ++i) {
            prefetch(ahead + i % 2 * t.ahead_stride);
            if (i % 2) ahead += 2 * t.ahead_step;
            add_line(i);
          }
        }
      }
      for (; place != end; advance(1)) {
        prefetch_ahead<P>(t, ahead);
        add_line(0);
      }
      MOE_UNROLL
      for (int v = 0; v < V; ++v) {
        const auto scale = load<Floats>(t.scales + group + v * kLanes);
        MOE_UNROLL
        for (int m = 0; m < M; ++m)
          add_scaled(t.out + m * t.out_stride + v * kLanes, sums[m][v], scale);
      }
    }
  }

 private:
  // Whichever are fewer, the inputs or the weights, stay in registers while the others pass by.
  template <int M, int V>
  static MOE_INLINE void add_step(const char* line, Index panel_stride, int step, const char* zeros,
                                  const char* const (&rows)[M], Index at, Floats (&sums)[M][V]) {
    const auto fetch = [&](int v) __attribute__((always_inline)) {
      return C::fetch(line + v / kPanelVectors * panel_stride, v % kPanelVectors, step,
                      zeros + v * kVectorBytes);
    };
    if constexpr (M < V) {
      Words bits[V];
      MOE_UNROLL
      for (int way = 0; way < C::kWays; ++way) {
        Floats x[M];
        MOE_UNROLL
        for (int m = 0; m < M; ++m) x[m] = input(rows[m] + at + 4 * way);
        MOE_UNROLL
        for (int v = 0; v < V; ++v) {
          if (way == 0) bits[v] = fetch(v);
          const Floats w = C::widen(bits[v], way, zeros + v * kVectorBytes);
          MOE_UNROLL
          for (int m = 0; m < M; ++m) sums[m][v] = C::accumulate(w, x[m], sums[m][v]);
        }
      }
    } else {
      Words bits[V];
      MOE_UNROLL
      for (int v = 0; v < V; ++v) bits[v] = fetch(v);
      MOE_UNROLL
      for (int way = 0; way < C::kWays; ++way) {
        Floats w[V];
        MOE_UNROLL
        for (int v = 0; v < V; ++v) w[v] = C::widen(bits[v], way, zeros + v * kVectorBytes);
        MOE_UNROLL
        for (int m = 0; m < M; ++m) {
          const Floats x = input(rows[m] + at + 4 * way);
          MOE_UNROLL
          for (int v = 0; v < V; ++v) sums[m][v] = C::accumulate(w[v], x, sums[m][v]);
        }
      }
    }
  }

  static MOE_INLINE Floats input(const char* at) {
    return (Floats)splat_word(load<std::uint32_t>(at));
  }
};

// Integer weights against int8 rows. A block's sum is exact, so every path gives the same one.
template <Codec kKind, int kBlock>
struct Int8Tile {
  static constexpr Codec kCodec = kKind;
  static constexpr Operand kOperand = kBlock == 32 ? Operand::int8x32 : Operand::int8x16;
  static constexpr bool kIsNibbles = inputs_per_line(kKind) == 8;
  static constexpr float kGain = kKind == Codec::e2m1 ? 0.5f : 1;
  static constexpr int kMiddle = kKind == Codec::e2m1 ? 12 : kIsNibbles ? 8 : 128;
  static constexpr int kTileRows = 4, kAccumulators = kRegisters / 2;
  static constexpr bool kWidenOnce = false;

  template <int M, int P>
  __attribute__((noinline)) static void run(const Tile& tile) {
    constexpr int V = P * kPanelVectors, kSteps = kIsNibbles ? 2 : 1;
    constexpr int kBlockLines = kBlock / (4 * kSteps);
    const Tile t = tile;
    const Block* rows[M];
    MOE_UNROLL
    for (int m = 0; m < M; ++m) rows[m] = reinterpret_cast<const Block*>(t.rows[m] + t.row_offset);
    const char* line = t.weights;
    std::uintptr_t ahead = t.ahead;
    for (int block = 0, group = 0, used = 0; block < t.lines / kBlockLines; ++block) {
      Words sums[M][V];
      MOE_UNROLL
      for (int m = 0; m < M; ++m) {
        const Words input_sums = splat_word(load<std::uint32_t>(rows[m][block].sums));
        MOE_UNROLL
        for (int v = 0; v < V; ++v)
          sums[m][v] =
              start(input_sums, load<Words>(t.zeros + (kHasZeros ? group : 0) + v * kLanes));
      }
      int at = 0;
#if defined(MOE_I8MM)
      if constexpr (M % 2 == 0) add_in_pairs<P>(t, rows, block, line, ahead, sums), at = kBlock;
#endif
      MOE_NO_UNROLL
      for (; at < kBlock; at += 4 * kSteps, line += kLine) {
        prefetch_ahead<P>(t, ahead);
        MOE_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          if (step) line = opaque(line);
          Words x[M];
          MOE_UNROLL
          for (int m = 0; m < M; ++m)
            x[m] = splat_word(load<std::uint32_t>(rows[m][block].codes + at + 4 * step));
          MOE_UNROLL
          for (int v = 0; v < V; ++v) {
            const Words w =
                fetch(line + v / kPanelVectors * t.panel_stride, v % kPanelVectors, step);
            MOE_UNROLL
            for (int m = 0; m < M; ++m) sums[m][v] = settled(accumulate(w, x[m], sums[m][v]));
          }
        }
      }
      MOE_UNROLL
      for (int m = 0; m < M; ++m) {
        const Floats input_scale = splat(rows[m][block].scale);
        MOE_UNROLL
        for (int v = 0; v < V; ++v) {
          const Floats scale = input_scale * load<Floats>(t.scales + group + v * kLanes);
          add_scaled(t.out + m * t.out_stride + v * kLanes, finish(sums[m][v]), scale);
        }
      }
      if ((used += kBlockLines) == t.lines_per_sum) used = 0, group += t.table_step;
    }
  }

 private:
  using Block = Int8Block<kBlock>;
  static constexpr bool kHasZeros = kKind == Codec::int8_zero || kKind == Codec::int4_zero;
  // Without a byte dot product, 4-bit sums stay in 16-bit halves. They may wrap on the way, but
  // each ends within 16 * 127 * 16 of zero.
  static constexpr bool kSumsInHalves = kIsNibbles && !kHasByteDot;
  static constexpr bool kSignsCodes = !kIsNibbles && !kByteDotIsUnsigned;

  static MOE_INLINE Words fetch(const char* line, int v, int step) {
    if (kKind == Codec::e2m1)
      return look_up((Words)((Bytes)E2m1::doubled() + 12), nibbles(line, v, step));
    if (kIsNibbles) return nibbles(line, v, step);
    return load<Words>(line + v * kVectorBytes) ^ (kSignsCodes ? 0x80808080 : 0);
  }

#if defined(MOE_I8MM)
  // A whole block. Each product takes eight inputs of two rows and of two outputs.
  template <int P, int M, int V>
  static MOE_INLINE void add_in_pairs(const Tile& t, const Block* const (&rows)[M], int block,
                                      const char*& line, std::uintptr_t& ahead,
                                      Words (&sums)[M][V]) {
    typedef std::uint64_t Halves __attribute__((vector_size(kVectorBytes)));
    constexpr int kLines = kIsNibbles ? 1 : 2;
    Words squares[M][V] = {};  // [m] has a vector's first two outputs, and [m + 1] its last two
    MOE_NO_UNROLL
    for (int at = 0; at < kBlock; at += 8, line += kLines * kLine) {
      for (int i = 0; i < kLines; ++i) prefetch_ahead<P>(t, ahead);
      MOE_UNROLL
      for (int v = 0; v < V; ++v) {
        const char* own = line + v / kPanelVectors * t.panel_stride;
        const Words first = fetch(own, v % kPanelVectors, 0);
        const Words second = fetch(own + (kLines - 1) * kLine, v % kPanelVectors, 1);
        MOE_UNROLL
        for (int m = 0; m < M; ++m) {
          const Halves x = {load<std::uint64_t>(rows[m & ~1][block].codes + at),
                            load<std::uint64_t>(rows[m | 1][block].codes + at)};
          squares[m][v] = dot_byte_halves((Words)x, zip(first, second, m % 2), squares[m][v]);
        }
      }
    }
    MOE_UNROLL
    for (int m = 0; m < M; ++m) {
      MOE_UNROLL
      for (int v = 0; v < V; ++v) {
        const auto low = (Halves)squares[m & ~1][v], high = (Halves)squares[m | 1][v];
        sums[m][v] += (Words)Halves{low[m % 2], high[m % 2]};
      }
    }
  }
#endif

  // The zero point's share of the block's sum.
  static MOE_INLINE Words start(Words input_sums, Words zeros) {
    if (kSumsInHalves) return (Words)((UShorts)input_sums * (UShorts)zeros);
    if (kSignsCodes && kKind == Codec::int8) return Words{};
    return dot_shorts(input_sums, kSignsCodes ? (Words)((UShorts)zeros + 128) : zeros);
  }

  static MOE_INLINE Words accumulate(Words w, Words x, Words sum) {
    return kSumsInHalves ? (Words)((UShorts)sum + dot_byte_pairs<true>(w, x))
                         : dot_bytes(w, x, sum);
  }

  static MOE_INLINE Floats finish(Words sum) {
    return to_floats(kSumsInHalves ? dot_shorts(sum, splat_word(0x10001)) : sum);
  }
};

}  // namespace moe::MOE_PATH
