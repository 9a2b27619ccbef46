// One task's product: cuts it into stretches of inputs and tiles of rows, and keeps the next
// weights on their way from memory meanwhile.
#pragma once

#include "block_int_row.h"
#include "borrowed.h"
#include "dots.h"
#include "rows.h"
#include "tile.h"

namespace moe::MOE_PATH {

// A floating-point sum ends with its group, or after this many of the group's inputs, and is then
// added to the output. This is part of the arithmetic.
constexpr int kLongestSum = 256;
// The inputs are taken a stretch at a time, so that they and the weights stay in the cache. No
// stretch ends a sum early, so its length does not reach the bits.
constexpr int kStretch = 4 * kLongestSum;
constexpr int kStretchGroups = 32;

// How many panels a tile of `rows` rows takes at once.
template <class T>
constexpr int tile_panels(int rows) {
  // Three rows by two panels would leave 16 registers none to spare.
  const int fit = T::kAccumulators / ((rows == 3 ? 4 : rows) * kPanelVectors);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

template <class T, int M = T::kTileRows>
MOE_INLINE void run_tile(const Tile& tile, int rows, int panels) {
  if constexpr (M > 1) {
    if (rows < M) return run_tile<T, M - 1>(tile, rows, panels);
  }
  constexpr int kWidest = tile_panels<T>(M);
  if (panels == kWidest) return T::template run<M, kWidest>(tile);
  Tile one = tile;
  for (int p = 0; p < panels; ++p) {
    T::template run<M, 1>(one);
    if (p + 1 < panels) one.skip_panels(1);
  }
}

// All the rows, in near-equal tiles that share out the prefetching of `ahead_bytes` a line.
template <class T>
MOE_INLINE void run_tiles(Tile tile, int rows, int panels, int ahead_bytes) {
  int tiles = ceil_div(rows, T::kTileRows);
  tile.ahead_step = (ahead_bytes + tiles - 1) / tiles;
  for (; tiles; --tiles) {
    const int height = (rows + tiles - 1) / tiles;
    // In a long batch the outputs are not in the cache either. These are the next task's.
    for (int m = 0; m < height; ++m) {
      prefetch(reinterpret_cast<std::uintptr_t>(tile.out + m * tile.out_stride) + 4 * kTaskColumns);
    }
    run_tile<T>(tile, height, panels);
    tile.rows += height, tile.out += height * tile.out_stride, rows -= height;
    tile.ahead += tile.ahead_step * tile.lines;
  }
}

// Rewrites a tile's weights as fp32 lines at `to`.
template <class T>
MOE_INLINE void widen_lines(Tile& tile, int panels, char* to) {
  constexpr int kDepth = inputs_per_line(T::kCodec);
  const Tile from = tile;
  tile.weights = to, tile.lines *= kDepth, tile.lines_per_sum *= kDepth;
  tile.panel_stride = tile.lines * kLine;
  for (int p = 0; p < panels; ++p) {
    const char* line = from.weights + p * from.panel_stride;
    const auto* zeros = reinterpret_cast<const char*>(from.zeros + p * kPanel);
    for (int i = 0, used = 0; i < from.lines; ++i, line += kLine, to += kDepth * kLine) {
      MOE_UNROLL
      for (int step = 0; step < T::kSteps; ++step) {
        Words bits[kPanelVectors];
        MOE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          bits[v] = T::fetch(line, v, step, zeros + v * kVectorBytes);
        MOE_UNROLL
        for (int way = 0; way < T::kWays; ++way) {
          MOE_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            store(to + (step * T::kWays + way) * kLine + v * kVectorBytes,
                  T::widen(bits[v], way, zeros + v * kVectorBytes));
          }
        }
      }
      if (++used == from.lines_per_sum) used = 0, zeros += 4 * from.table_step;
    }
  }
}

// The scales and zero points of one stretch, widened for a task's columns.
struct GroupTables {
  alignas(kLine) float scales[kStretchGroups][kTaskColumns];
  alignas(kLine) std::uint32_t zeros[kStretchGroups][kTaskColumns];

  template <Scalar kType>
  MOE_INLINE void read_scales(const char* from, int column, int count, float gain) {
    for (int g = 0; g < count; ++g, from += kPanel * size_of(kType)) {
      MOE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        store(&scales[g][column + v * kLanes], load_scales<kType>(from, v) * gain);
      }
    }
  }

  // For a matrix that stores no scales, or no zero points. Its tiles read only the first group's.
  void set_defaults(float scale, int zero) {
    for (int column = 0; column < kTaskColumns; column += kLanes) {
      store(&scales[0][column], splat(scale));
      store(&zeros[0][column], splat_word((-zero & 0xFFFF) * 0x10001u));
    }
  }

  void read(const Product& product, Index groups, Index first, int count, float gain) {
    const Matrix& m = *product.matrix;
    if (m.code_bits) return read_levels(product, m.scales, m.subscales, first, count, gain, scales);
    const Index group_bytes = m.scale_width * size_of(m.scale_type);
    for (int p = 0; p < product.panels; ++p) {
      const int column = p * kPanel;
      const Index at = (product.first_panel + p) * groups + first;
      const char* from = m.scales[product.slot] + at * group_bytes;
      prefetch_next_task(from, count * group_bytes, groups * group_bytes);
      if (m.scale_width == 1) {
        for (int g = 0; g < count; ++g) {
          const Floats scale = splat(load<float>(from + 4 * g) * gain);
          for (int v = 0; v < kPanelVectors; ++v) store(&scales[g][column + v * kLanes], scale);
        }
      } else {
        switch (m.scale_type) {
          case Scalar::f32:
            read_scales<Scalar::f32>(from, column, count, gain);
            break;
          case Scalar::bf16:
            read_scales<Scalar::bf16>(from, column, count, gain);
            break;
          case Scalar::f16:
            read_scales<Scalar::f16>(from, column, count, gain);
            break;
          case Scalar::e4m3:
            read_scales<Scalar::e4m3>(from, column, count, gain);
            break;
          case Scalar::e8m0:
            read_scales<Scalar::e8m0>(from, column, count, gain);
            break;
        }
      }
      if (!m.zeros) continue;
      from = m.zeros[product.slot] + at * kPanel;
      prefetch_next_task(from, count * kPanel, groups * kPanel);
      for (int g = 0; g < count; ++g) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words negated = -load_bytes(from + g * kPanel + v * kLanes);
          store(&zeros[g][column + v * kLanes], (negated & 0xFFFF) | negated << 16);
        }
      }
    }
  }

 private:
  static MOE_INLINE void prefetch_next_task(const char* from, Index bytes, Index panel_bytes) {
    const auto next = reinterpret_cast<std::uintptr_t>(from) + kTaskPanels * panel_bytes;
    for (Index at = 0; at < bytes; at += kLine) prefetch(next + at);
  }
};

MOE_INLINE void read_bias(const Product& product, float (&bias)[kTaskColumns]) {
  const Matrix& m = *product.matrix;
  const Index first = product.first_panel * kPanel, columns = product.panels * kPanel;
  for (int column = 0; column < kTaskColumns; column += kLanes) store(bias + column, Floats{});
  for (Index i = 0; m.bias && i < least(columns, m.n - first); ++i) {
    bias[i] = load_float(m.bias[product.slot] + (first + i) * m.bias_step, m.bias_type);
  }
}

inline void start_from_bias(const Product& product) {
  alignas(kLine) float bias[kTaskColumns];
  read_bias(product, bias);
  for (int column = 0; column < product.panels * kPanel; column += kLanes) {
    const auto values = load<Floats>(bias + column);
    for (int row = 0; row < product.num_rows; ++row)
      store(product.out + row * product.out_stride + column, values);
  }
}

constexpr int kStagedBytes = kTaskPanels * kLongestSum * kLine;

// One stretch of `span` panels, which `tile` describes at its first panel. `next` follows it.
template <class T>
MOE_INLINE void run_span(Tile tile, int rows, int span, std::uintptr_t next, char* staged) {
  constexpr int kDepth = inputs_per_line(T::kCodec);
  const bool widens = T::kWidenOnce && rows > T::kTileRows;
  const int width =
      widens ? tile_panels<F32>(F32::kTileRows) : tile_panels<T>(least(rows, T::kTileRows));
  const int streams = prefetched_streams(width);
  const auto start = reinterpret_cast<std::uintptr_t>(tile.weights);
  int ahead_bytes = tile.ahead_stride ? kLine * width / streams : 0;
  // One or two rows only wait for memory, which then does best with a hint and no more.
  if (rows <= 2 && width == kTaskPanels) next = start + kNearAhead;
  if (rows <= 2 && width == 2) ahead_bytes = ahead_bytes * 3 / 4;
  for (int p = 0; p < span; p += width) {
    const int following = p - p % streams + streams;
    tile.ahead = (following < span ? start + following * tile.ahead_stride : next) +
                 p % streams * tile.lines * ahead_bytes;
    if constexpr (T::kWidenOnce) {
      if (widens) {
        Tile wide = tile;
        widen_lines<T>(wide, least(width, span - p), staged);
        run_tiles<FloatTile<F32>>(wide, rows, least(width, span - p), ahead_bytes / kDepth);
      }
    }
    if (!widens) run_tiles<T>(tile, rows, least(width, span - p), ahead_bytes);
    if (p + width < span) tile.skip_panels(width);
  }
}

// The same for borrowed weights, which first have to be put into lines.
template <class T>
MOE_INLINE void run_borrowed(Tile tile, const Product& product, Index k, std::uintptr_t next,
                             char* staged) {
  const Matrix& m = *product.matrix;
  const int inputs = least(tile.lines * inputs_per_line(T::kCodec), m.k - k);
  const int outputs = least(product.panels * kPanel, m.n - product.first_panel * kPanel);
  const Index ahead = next - reinterpret_cast<std::uintptr_t>(tile.weights);
  tile.panel_stride = tile.lines * kLine;
  Borrowed<T::kCodec>::pack({tile.weights, m.n_step, m.k_step, outputs, inputs, ahead}, staged,
                            tile.panel_stride);
  tile.weights = staged, tile.ahead_stride = 0;
  run_span<T>(tile, product.num_rows, product.panels, reinterpret_cast<std::uintptr_t>(staged),
              staged);
}

// The same for codes that first have to be widened to bytes.
template <class T>
void run_narrow(Tile tile, const Product& product, Index k, char* staged) {
  constexpr int kPanelBytes = kBlockIntStretch * kPanel;
  alignas(kLine) char bytes[kTaskPanels * kPanelBytes];
  for (int p = 0; p < product.panels; ++p) {
    widen_codes(*product.matrix, product.slot, product.first_panel + p, k, 4 * tile.lines,
                T::kMiddle, bytes + p * kPanelBytes);
  }
  tile.weights = bytes, tile.panel_stride = kPanelBytes, tile.ahead_stride = 0;
  run_span<T>(tile, product.num_rows, product.panels, reinterpret_cast<std::uintptr_t>(bytes),
              staged);
}

template <class T>
void multiply(const Product& product) {
  constexpr int kDepth = inputs_per_line(T::kCodec);
  const Matrix& m = *product.matrix;
  const int rows = product.num_rows;
  const float gain = T::kGain * (m.factor ? load<float>(m.factor[product.slot]) : 1);
  start_from_bias(product);
  if constexpr (kDepth <= 2) {
    if (m.borrowed && m.k_step * kDepth == 4) return add_dots<T>(product, gain);
  }
  if constexpr (inputs_per_block(T::kOperand) > 1) {
    if (m.code_bits && rows == 1 && product.panels == kTaskPanels && m.is_banded(product.first_panel))
      return add_block_int_row<inputs_per_block(T::kOperand)>(product);
  }
  Index stretch = kStretch;
  if (T::kWidenOnce && rows > T::kTileRows) stretch = kLongestSum;
  if (m.borrowed) stretch = kLongestSum * kDepth;
  if (m.code_bits) stretch = kBlockIntStretch;
  const Index group = m.group ? m.group : m.depth, groups = m.groups();
  const int most_groups = group <= kLongestSum ? least(stretch / group, kStretchGroups) : 1;
  const std::uintptr_t origin = m.address(product.slot, product.first_panel);
  const Index input_bytes = m.borrowed ? m.k_step : kLine / kDepth;

  GroupTables tables;
  tables.set_defaults(gain, T::kMiddle);
  alignas(kLine) char staged[kStagedBytes];

  Tile tile = {};
  tile.panel_stride = tile.ahead_stride = m.stride_after(product.first_panel);
  tile.rows = product.rows, tile.out = product.out, tile.out_stride = product.out_stride;
  tile.lines_per_sum = least(group, kLongestSum) / kDepth;
  tile.scales = tables.scales[0], tile.zeros = tables.zeros[0];
  tile.table_step = most_groups > 1 ? kTaskColumns : 0;
  for (Index k = 0, first_group = 0, stop; k < m.depth; k = stop) {
    const Index groups_end = least((first_group + most_groups) * group, m.depth);
    stop = least(k + stretch, groups_end);
    const int count = least(most_groups, groups - first_group);
    if (m.scales && k == first_group * group)
      tables.read(product, groups, first_group, count, gain);
    tile.weights = reinterpret_cast<const char*>(origin + k * input_bytes);
    tile.row_offset = operand_bytes(T::kOperand, k), tile.lines = (stop - k) / kDepth;
    const std::uintptr_t next = stop < m.depth ? origin + stop * input_bytes : product.next;
    if constexpr (kDepth <= 2) {
      if (m.borrowed) run_borrowed<T>(tile, product, k, next, staged);
    }
    if constexpr (T::kCodec == Codec::int8) {
      if (m.is_narrow) run_narrow<T>(tile, product, k, staged);
    }
    if (!m.borrowed && !m.is_narrow) run_span<T>(tile, rows, product.panels, next, staged);
    if constexpr (T::kCodec == Codec::int8 || T::kCodec == Codec::int4) {
      if (m.offsets) add_offsets<T::kOperand>(product, first_group, count, gain, tables.scales);
    }
    if (stop == groups_end) first_group += most_groups;
  }
}

}  // namespace moe::MOE_PATH
