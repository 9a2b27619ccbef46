// bf16 weights on AMX, packed or borrowed.
#pragma once

#include "amx.h"

namespace moe::MOE_PATH {

// Sixteen lines, one from each of 16 outputs, become sixteen lines of their panel.
MOE_INLINE void transpose_lines(const char* from, Index stride, char* to) {
  const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  Words lines[2][kPanel];
  MOE_UNROLL
  for (int i = 0; i < kPanel; ++i, from = opaque(from + stride)) lines[0][i] = load<Words>(from);
  MOE_UNROLL
  for (int round = 0; round < 4; ++round) {  // each is a perfect shuffle
    MOE_UNROLL
    for (int i = 0; i < kPanel; ++i) {
      const Words* halves = &lines[round % 2][i / 2];
      lines[1 - round % 2][i] = (Words)_mm512_permutex2var_epi32(
          (Native)halves[0], (Native)(low + i % 2 * 8), (Native)halves[8]);
    }
  }
  MOE_UNROLL
  for (int i = 0; i < kPanel; ++i) store(to + i * kLine, lines[0][i]);
}

// Each value as kParts bf16 numbers. Three hold an fp32 exactly; one is for what is bf16 already.
template <Operand kOperand>
void prepare_bf16_blocks(const Inputs& inputs) {
  constexpr int kParts = operand_bytes(kOperand, kAmxInputs) / kLine;
  for_each_block<kOperand>(inputs, [](const Floats* values, char* to) {
    for (int v = 0; v < kAmxInputs / kLanes; ++v) {
      Floats rest = values[v];
      MOE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Words top = (Words)rest & 0xFFFF0000;
        store(to + part * kLine + 2 * v * kLanes, __builtin_convertvector(top >> 16, LaneHalves));
        // Not `rest - top` alone, which would turn an infinity into NaN.
        rest = select(rest == (Floats)top, Floats{}, rest - (Floats)top);
      }
    }
  });
}

// The sums stay in tiles from a stretch's first input to its last, and a row's sum
// does not depend on the others, so every batch size gives the same bits.
template <Operand kOperand>
class Bf16Amx {
 public:
  static void multiply(const Product& product) {
    const Matrix& m = *product.matrix;
    alignas(kLine) float bias[kTaskColumns];
    read_bias(product, bias);
    alignas(kLine) Staged staged;
    const std::uintptr_t origin = m.address(product.slot, product.first_panel);
    const Index whole = m.borrowed ? 0 : m.depth / kAmxInputs * kAmxInputs;
    const Index stride = m.stride_after(product.first_panel);
    const int passes = ceil_div(product.num_rows, kAmxRows);
    // A few rows only wait for memory. More take turns at a stretch that stays in the cache, and
    // have time to fetch the next one.
    for (Index k = 0, stop; k < whole; k = stop) {
      stop = passes == 1 ? whole : least(k + kStretch, whole);
      const std::uintptr_t here = origin + k / 2 * kLine;
      const std::uintptr_t next = stop < whole ? origin + stop / 2 * kLine : product.next;
      Lookahead lookahead(passes == 1 ? here + kAhead : next, stride,
                          ceil_div(kStepBytes / kTaskPanels, passes));
      const auto* weights = reinterpret_cast<const char*>(here);
      add_stretch(product, {weights, stride, k, (stop - k) / kAmxInputs, k ? nullptr : bias},
                  lookahead);
    }
    // Borrowed rows are fetched half while they are transposed, and half while AMX multiplies.
    const bool has_rows = m.borrowed && m.k_step == 2;
    const int share = kStepBytes / kTaskPanels / 2;
    Lookahead lookahead =
        has_rows ? Lookahead(product.next, stride, ceil_div(share, passes)) : Lookahead();
    for (Index k = whole; k < m.k; k += kStagedInputs) {
      const Index steps = ceil_div(least(kStagedInputs, m.k - k), kAmxInputs);
      if (has_rows) {
        lookahead.address = stage_rows(product, k, staged, {lookahead.address, stride, share});
      } else {
        stage(product, k, steps, staged[0], sizeof staged[0]);
      }
      add_stretch(product, {staged[0], sizeof staged[0], k, steps, k ? nullptr : bias}, lookahead);
    }
    _tile_release();
    sync_memory(product.out);
  }

 private:
  static constexpr int kParts = operand_bytes(kOperand, kAmxInputs) / kLine;
  static constexpr int kStepLines = kAmxInputs / 2, kStepBytes = kStepLines * kLine;
  static constexpr int kStagedInputs = 256, kAhead = 3 * kStepBytes;

  using Staged = char[kTaskPanels][kStagedInputs / 2 * kLine];

  struct Stretch {
    const char* weights;
    Index panel_stride, first_input, steps;
    const float* bias;  // what the sums start from; null after the first stretch
  };

  // Copies what does not lie in whole steps of lines: borrowed weights, and a panel's last lines.
  static void stage(const Product& product, Index k, Index steps, char* to, Index to_stride) {
    const Matrix& m = *product.matrix;
    const int inputs = least(steps * kAmxInputs, m.k - k), bytes = ceil_div(inputs, 2) * kLine;
    const std::uintptr_t origin = m.address(product.slot, product.first_panel);
    const auto* from = reinterpret_cast<const char*>(origin);
    if (m.borrowed) {
      const int outputs = least(product.panels * kPanel, m.n - product.first_panel * kPanel);
      const Index ahead =
          k + inputs < m.k ? inputs * m.k_step : product.next - origin - k * m.k_step;
      const Patch patch = {from + k * m.k_step, m.n_step, m.k_step, outputs, inputs, ahead};
      Borrowed<Codec::bf16>::pack(patch, to, to_stride);
    }
    for (int p = 0; p < product.panels; ++p, to += to_stride) {
      const Index at = p * m.stride_after(product.first_panel) + k / 2 * kLine;
      if (!m.borrowed) std::memcpy(to, from + at, bytes);
      std::memset(to + bytes, 0, steps * kStepBytes - bytes);
    }
  }

  // Borrowed weights whose inputs are contiguous. Returns how far the prefetching got.
  static std::uintptr_t stage_rows(const Product& product, Index k, Staged& to,
                                   Lookahead lookahead) {
    const Matrix& m = *product.matrix;
    const auto* from = reinterpret_cast<const char*>(m.address(product.slot, product.first_panel));
    const int inputs = least(kStagedInputs, m.k - k);
    for (int p = 0; p < product.panels; ++p) {
      const int rows = least(kPanel, m.n - (product.first_panel + p) * kPanel);
      for (int at = 0; at < inputs; at += kAmxInputs) {
        lookahead.step();
        const char* square = from + p * m.panel_stride + 2 * (k + at);
        char* lines = to[p] + at / 2 * kLine;
        if (rows == kPanel && at + kAmxInputs <= inputs) {
          transpose_lines(square, m.n_step, lines);
          continue;
        }
        char padded[kPanel][kLine] = {};
        for (int i = 0; i < rows; ++i)
          std::memcpy(padded[i], square + i * m.n_step, 2 * least(kAmxInputs, inputs - at));
        transpose_lines(padded[0], kLine, lines);
      }
    }
    return lookahead.address;
  }

  static void add_stretch(const Product& product, const Stretch& s, Lookahead& lookahead) {
    sync_memory(s.weights), sync_memory(s.bias), sync_memory(product.out);
    for (int row = 0, shaped_for = 0; row < product.num_rows; row += 2 * kAmxRows) {
      const int rows = least(2 * kAmxRows, product.num_rows - row);
      if (rows != shaped_for) shape_tiles(shaped_for = rows);
      const char* x = product.rows[row] + operand_bytes(kOperand, s.first_input);
      float* out = product.out + row * product.out_stride;
      if (rows <= kAmxRows) add_short(product, s, x, out, lookahead);
      for (int p = 0; rows > kAmxRows && p < product.panels; p += 2)
        add_tall(product, s, p, x, out + p * kPanel, lookahead);
    }
    sync_memory(s.weights);
  }

  // Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
  static MOE_INLINE void shape_tiles(int rows) {
    const int upper = least(rows, kAmxRows), lower = rows > kAmxRows ? rows - kAmxRows : rows;
    const int heights[] = {upper, upper, lower, lower, upper, lower, kStepLines, kStepLines};
    TileShapes shapes;
    for (int tile = 0; tile < 8; ++tile) shapes.set(tile, heights[tile]);
    shapes.apply();
  }

  // One tile of rows against four panels.
  static void add_short(const Product& product, const Stretch s, const char* x, float* out,
                        Lookahead& shared_lookahead) {
    const Index x_stride = spacing(product), out_stride = 4 * product.out_stride;
    const int panels = product.panels;
    const float* start = s.bias ? s.bias : out;
    const Index start_stride = s.bias ? 0 : out_stride;
    Lookahead lookahead = shared_lookahead;
#define MOE_EACH_PANEL(action) \
  action(0, 6);                \
  if (panels > 1) {            \
    action(1, 7);              \
  }                            \
  if (panels > 2) {            \
    action(2, 6);              \
  }                            \
  if (panels > 3) {            \
    action(3, 7);              \
  }
#define MOE_LOAD_SUMS(sums, _) _tile_loadd(sums, start + sums * kPanel, start_stride)
#define MOE_STORE_SUMS(sums, _) _tile_stored(sums, out + sums * kPanel, out_stride)
#define MOE_ADD_STEP(sums, weights)                          \
  if (sums % kParts == part) lookahead.step();               \
  _tile_loadd(weights, line + sums * s.panel_stride, kLine); \
  _tile_dpbf16ps(sums, 4, weights)
    MOE_EACH_PANEL(MOE_LOAD_SUMS)
    const char* line = s.weights;
    for (Index step = 0; step < s.steps; ++step, line += kStepBytes) {
      MOE_UNROLL
      for (int part = 0; part < kParts; ++part, x += kLine) {
        _tile_loadd(4, x, x_stride);
        MOE_EACH_PANEL(MOE_ADD_STEP)
      }
    }
    MOE_EACH_PANEL(MOE_STORE_SUMS)
#undef MOE_EACH_PANEL
#undef MOE_LOAD_SUMS
#undef MOE_STORE_SUMS
#undef MOE_ADD_STEP
    shared_lookahead = lookahead;
  }

  // Two tiles of rows against two panels. A lone last panel is computed twice.
  static void add_tall(const Product& product, const Stretch s, int panel, const char* x,
                       float* out, Lookahead& shared_lookahead) {
    const Index x_stride = spacing(product), out_stride = 4 * product.out_stride;
    const int second = panel + 1 < product.panels;
    float* lower = out + kAmxRows * product.out_stride;
    Lookahead lookahead = shared_lookahead;
    const float* start = s.bias ? s.bias + panel * kPanel : out;
    const Index start_stride = s.bias ? 0 : out_stride;
    _tile_loadd(0, start, start_stride);
    _tile_loadd(1, start + second * kPanel, start_stride);
    _tile_loadd(2, s.bias ? start : lower, start_stride);
    _tile_loadd(3, (s.bias ? start : lower) + second * kPanel, start_stride);
    // In a long batch the outputs are not in the cache. Each step asks for a few of them.
    auto unfetched = reinterpret_cast<std::uintptr_t>(out);
    const char* line = s.weights + panel * s.panel_stride;
    for (Index step = 0; step < s.steps; ++step, line += kStepBytes) {
      for (int row = 0; step < kAmxRows && row < 2; ++row, unfetched += out_stride)
        prefetch(unfetched), prefetch(unfetched + kLine);
      MOE_UNROLL
      for (int part = 0; part < kParts; ++part, x += kLine) {
        _tile_loadd(4, x, x_stride);
        if (part == 0) _tile_stream_loadd(6, line, kLine);
        _tile_dpbf16ps(0, 4, 6);
        if (part == 0) _tile_stream_loadd(7, line + second * s.panel_stride, kLine);
        _tile_dpbf16ps(1, 4, 7);
        if (part == 0) lookahead.step(), lookahead.step();
        _tile_loadd(5, x + kAmxRows * x_stride, x_stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        if (part == kParts - 1) lookahead.step(), lookahead.step();
      }
    }
    _tile_stored(0, out, out_stride);
    _tile_stored(1, out + second * kPanel, out_stride);
    _tile_stored(2, lower, out_stride);
    _tile_stored(3, lower + second * kPanel, out_stride);
    shared_lookahead = lookahead;
  }
};

}  // namespace moe::MOE_PATH
