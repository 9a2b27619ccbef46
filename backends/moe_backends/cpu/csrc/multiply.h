// One task's product: cuts it into stretches of inputs and tiles of rows, and keeps the next
// weights on their way from memory meanwhile.
#pragma once

#include "borrowed.h"
#include "rows.h"
#include "tile.h"

namespace moe::MOE_PATH {

// Each stretch is summed on its own and then added to the output, so these are part of the
// arithmetic: they may depend on the format, but never on the number of rows.
constexpr int kStretch = 256;
constexpr int kStretchGroups = 16;

// How many panels a tile of `rows` rows takes at once.
template <class T>
constexpr int tile_panels(int rows) {
  const int fit = T::kAccumulators / (rows * kPanelVectors);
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
    one.weights += one.panel_stride, one.ahead += one.ahead_stride;
    one.scales += kPanel, one.zeros += kPanel, one.out += kPanel;
  }
}

// All the rows, in near-equal tiles that share out the prefetching of `ahead_bytes` a panel.
template <class T>
MOE_INLINE void run_tiles(Tile tile, int rows, int panels, int ahead_bytes) {
  if (rows <= T::kTileRows) {
    tile.ahead_step = ahead_bytes ? kLine / (tile.lines * kLine / ahead_bytes) : 0;
    return run_tile<T>(tile, rows, panels);
  }
  int tiles = ceil_div(rows, T::kTileRows);
  tile.ahead_step = ceil_div(ahead_bytes, tiles * tile.lines);
  for (; tiles; --tiles) {
    const int height = (rows + tiles - 1) / tiles;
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
  tile.weights = to, tile.lines *= kDepth, tile.lines_per_group *= kDepth;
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
      if (++used == from.lines_per_group) used = 0, zeros += 4 * kTaskColumns;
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

  void fill(int count, float scale, int zero) {
    for (int g = 0; g < count; ++g) {
      for (int column = 0; column < kTaskColumns; column += kLanes) {
        store(&scales[g][column], splat(scale));
        store(&zeros[g][column], splat_word((-zero & 0xFFFF) * 0x10001u));
      }
    }
  }

  void read(const Product& product, Index groups, Index first, int count, float gain) {
    const Matrix& m = *product.matrix;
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

inline void start_from_bias(const Product& product) {
  const Matrix& m = *product.matrix;
  const Index first = product.first_panel * kPanel, columns = product.panels * kPanel;
  alignas(kLine) float bias[kTaskColumns];
  for (int column = 0; column < kTaskColumns; column += kLanes) store(bias + column, Floats{});
  for (Index i = 0; m.bias && i < least(columns, m.n - first); ++i) {
    bias[i] = load_float(m.bias[product.slot] + (first + i) * m.bias_step, m.bias_type);
  }
  for (int column = 0; column < columns; column += kLanes) {
    const auto values = load<Floats>(bias + column);
    for (int row = 0; row < product.num_rows; ++row)
      store(product.out + row * product.out_stride + column, values);
  }
}

template <class T>
void multiply(const Product& product) {
  constexpr int kDepth = inputs_per_line(T::kCodec);
  const Matrix& m = *product.matrix;
  const int rows = product.num_rows;
  const bool widens = T::kWidenOnce && rows > T::kTileRows;
  const int width =
      widens ? tile_panels<F32>(F32::kTileRows) : tile_panels<T>(least(rows, T::kTileRows));
  const Index group = m.group ? m.group : m.depth, groups = m.groups();
  const int most_groups = group < kStretch ? least(kStretch / group, kStretchGroups) : 1;
  const float gain = T::kGain * (m.factor ? load<float>(m.factor[product.slot]) : 1);
  const std::uintptr_t origin = m.address(product.slot, product.first_panel);
  const Index input_bytes = m.borrowed ? m.k_step : kLine / kDepth;

  GroupTables tables;
  tables.fill(most_groups, gain, T::kMiddle);
  alignas(kLine) char staged[kTaskPanels * kStretch * kLine];
  start_from_bias(product);

  for (Index k = 0, first_group = 0, stop; k < m.depth; k = stop) {
    const Index groups_end = least((first_group + most_groups) * group, m.depth);
    stop = least(k + kStretch, groups_end);
    const std::uintptr_t here = origin + k * input_bytes;
    const std::uintptr_t next = stop < m.depth ? origin + stop * input_bytes : product.next;
    if (m.scales && k == first_group * group) {
      tables.read(product, groups, first_group, least(most_groups, groups - first_group), gain);
    }
    if (stop == groups_end) first_group += most_groups;

    const int lines = (stop - k) / kDepth;
    const char* weights = reinterpret_cast<const char*>(here);
    Index panel_stride = m.panel_stride;
    if constexpr (kDepth <= 2) {
      if (m.borrowed) {
        const int outputs = least(product.panels * kPanel, m.n - product.first_panel * kPanel);
        const int inputs = least(stop, m.k) - k;
        panel_stride = lines * kLine;
        Borrowed<T::kCodec>::pack(
            {weights, m.n_step, m.k_step, outputs, inputs, Index(next - here)}, staged,
            panel_stride);
        weights = staged;
      }
    }
    for (int p = 0; p < product.panels; p += width) {
      const int panels = least(width, product.panels - p);
      Tile tile;
      tile.weights = weights + p * panel_stride, tile.panel_stride = panel_stride;
      tile.rows = product.rows, tile.row_offset = operand_bytes(T::kOperand, k);
      tile.lines = lines, tile.lines_per_group = least(group / kDepth, lines);
      tile.scales = tables.scales[0] + p * kPanel, tile.zeros = tables.zeros[0] + p * kPanel;
      tile.out = product.out + p * kPanel, tile.out_stride = product.out_stride;
      tile.ahead = next + p * m.panel_stride, tile.ahead_stride = m.panel_stride;
      const int ahead_bytes = m.borrowed ? 0 : lines * kLine;
      if constexpr (T::kWidenOnce) {
        if (widens) {
          widen_lines<T>(tile, panels, staged);
          run_tiles<FloatTile<F32>>(tile, rows, panels, ahead_bytes);
          continue;
        }
      }
      run_tiles<T>(tile, rows, panels, ahead_bytes);
    }
  }
}

}  // namespace moe::MOE_PATH
