// Products on AMX, whose eight tiles each hold up to 16 lines. Sixteen lines of a panel are already
// in the form that it multiplies by, so it reads the same weights as every other path.
#pragma once

#include "multiply.h"

namespace moe::MOE_PATH {

constexpr int kAmxRows = 16, kAmxInputs = 32;

// The tile intrinsics do not tell the compiler which memory they read or write.
MOE_INLINE void sync_memory(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

struct alignas(kLine) TileShapes {
  std::uint8_t palette = 1, reserved[15] = {};
  std::uint16_t bytes[16] = {};
  std::uint8_t rows[16] = {};

  MOE_INLINE void set(int tile, int height, int width = kLine) {
    rows[tile] = height, bytes[tile] = width;
  }
  MOE_INLINE void apply() const {
    sync_memory(this);
    _tile_loadconfig(this);
    sync_memory(this);
  }
};

MOE_INLINE Index spacing(const Product& product) {
  return product.num_rows > 1 ? product.rows[1] - product.rows[0] : 0;
}

// Asks for a task's four streams of weights, a few lines at a time.
struct Lookahead {
  std::uintptr_t address;
  Index stride;
  int lines;  // of each stream, at each step

  MOE_INLINE void step() {
    for (int i = 0; i < lines; ++i, address += kLine) {
      MOE_UNROLL
      for (int p = 0; p < kTaskPanels; ++p) prefetch(address + p * stride);
    }
  }
};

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

// bf16 weights. The sums stay in tiles from a stretch's first input to its last, and a row's sum
// does not depend on the others, so every batch size gives the same bits.
template <Operand kOperand>
class Bf16Amx {
 public:
  static void multiply(const Product& product) {
    const Matrix& m = *product.matrix;
    start_from_bias(product);
    alignas(kLine) char staged[kTaskPanels][kStagedInputs / 2 * kLine];
    const std::uintptr_t origin = m.address(product.slot, product.first_panel);
    const Index whole = m.borrowed ? 0 : m.depth / kAmxInputs * kAmxInputs;
    const Index stride = m.stride_after(product.first_panel);
    if (whole) {
      const auto* weights = reinterpret_cast<const char*>(origin);
      // A few rows only wait for memory. More have time to fetch the whole of the next task.
      const int passes = ceil_div(product.num_rows, kAmxRows);
      const Lookahead lookahead = {passes == 1 ? origin + kAhead : product.next, stride,
                                   int(ceil_div(kStepLines / kTaskPanels, passes))};
      add_stretch(product, {weights, stride, 0, whole / kAmxInputs}, lookahead);
    }
    for (Index k = whole; k < m.k; k += kStagedInputs) {
      const Index steps = ceil_div(least(kStagedInputs, m.k - k), kAmxInputs);
      stage(product, k, steps, staged[0], sizeof staged[0]);
      add_stretch(product, {staged[0], sizeof staged[0], k, steps}, {});
    }
    _tile_release();
    sync_memory(product.out);
  }

 private:
  static constexpr int kParts = operand_bytes(kOperand, kAmxInputs) / kLine;
  static constexpr int kStepLines = kAmxInputs / 2, kStepBytes = kStepLines * kLine;
  static constexpr int kStagedInputs = 256, kAhead = 3 * kStepBytes;

  struct Stretch {
    const char* weights;
    Index panel_stride, first_input, steps;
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

  static void add_stretch(const Product& product, const Stretch& s, Lookahead lookahead) {
    sync_memory(s.weights);
    sync_memory(product.out);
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
#define MOE_LOAD_SUMS(sums, _) _tile_loadd(sums, out + sums * kPanel, out_stride)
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
    _tile_loadd(0, out, out_stride);
    _tile_loadd(1, out + second * kPanel, out_stride);
    _tile_loadd(2, lower, out_stride);
    _tile_loadd(3, lower + second * kPanel, out_stride);
    const char* line = s.weights + panel * s.panel_stride;
    for (Index step = 0; step < s.steps; ++step, line += kStepBytes) {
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

// Integer weights against int8 rows. AMX takes whole tiles of rows, and `Int8Tile` the rest. Both
// make a block's exact sum and scale it in the same way, so they give the same bits.
template <class C>
class Int8Amx {
 public:
  static void multiply(const Product& product) {
    const int tiled = product.num_rows / kAmxRows * kAmxRows;
    Product part = product;
    part.num_rows = tiled;
    if (tiled) multiply_tiles(part);
    part.rows += tiled, part.out += tiled * part.out_stride;
    part.num_rows = product.num_rows - tiled;
    if (part.num_rows) MOE_PATH::multiply<Vectors>(part);
  }

 private:
  using Vectors = Int8Tile<C::kCodec, kAmxInputs>;
  using Block = Int8Block<kAmxInputs>;
  static constexpr int kBlockLines = kAmxInputs / 4, kStoredLines = kBlockLines / C::kSteps;
  static constexpr int kBlocks = 16;  // of a stretch

  struct Stretch {
    alignas(kLine) char codes[kBlocks][kBlockLines * kLine];  // signed, less their zero points
    alignas(kLine) float scales[kBlocks][kPanel];
  };

  static void multiply_tiles(const Product& product) {
    const Matrix& m = *product.matrix;
    const float gain = Vectors::kGain * (m.factor ? load<float>(m.factor[product.slot]) : 1);
    start_from_bias(product);
    TileShapes shapes;
    for (int tile = 0; tile < 2; ++tile) {
      shapes.set(tile, kAmxRows), shapes.set(4 + tile, kAmxRows, kAmxInputs);
      shapes.set(6 + tile, kBlockLines);
    }
    shapes.apply();
    const Index blocks = m.depth / kAmxInputs, group = m.group ? m.group / kAmxInputs : blocks;
    const Index stride = m.stride_after(product.first_panel);
    const auto* weights =
        reinterpret_cast<const char*>(m.address(product.slot, product.first_panel));
    const int tiles = product.num_rows / kAmxRows;
    GroupTables tables;
    tables.set_defaults(gain, Vectors::kMiddle);
    Stretch stretches[kTaskPanels];
    // Each pair of blocks asks for a share of the next task's weights.
    const int share = ceil_div(2 * kStoredLines, kTaskPanels * tiles);
    for (Index first = 0; first < blocks; first += kBlocks) {
      const int count = least(kBlocks, blocks - first);
      const Index first_group = first / group, offset = first * kStoredLines * kLine;
      tables.read(product, m.groups(), first_group, (first + count - 1) / group - first_group + 1,
                  gain);
      for (int p = 0; p < product.panels; ++p) {
        const char* line = weights + p * stride + offset;
        for (int b = 0, g = 0, used = first % group; b < count; ++b) {
          store(stretches[p].scales[b], load<Floats>(&tables.scales[g][p * kPanel]));
          const auto* zeros = reinterpret_cast<const char*>(&tables.zeros[g][p * kPanel]);
          MOE_UNROLL
          for (int i = 0; i < kBlockLines; ++i) {
            store(stretches[p].codes[b] + i * kLine,
                  C::fetch(line + i / C::kSteps * kLine, 0, i % C::kSteps, zeros));
          }
          line += kStoredLines * kLine;
          if (++used == group) used = 0, ++g;
        }
      }
      sync_memory(stretches);
      Lookahead lookahead = {product.next + offset, stride, share};
      for (int row = 0; row < product.num_rows; row += kAmxRows) {
        for (int p = 0; p < product.panels; ++p) {
          add_tile(stretches[p], count, product.rows[row] + first * sizeof(Block), spacing(product),
                   product.out + row * product.out_stride + p * kPanel, product.out_stride,
                   lookahead);
        }
      }
    }
    _tile_release();
  }

  // While AMX multiplies two blocks, the vector unit scales the sums of the two before them.
  __attribute__((noinline)) static void add_tile(const Stretch& stretch, int blocks, const char* x,
                                                 Index x_stride, float* out, Index out_stride,
                                                 Lookahead& shared_lookahead) {
    alignas(kLine) std::int32_t sums[4][kAmxRows][kPanel];
    Lookahead lookahead = shared_lookahead;
    Floats totals[kAmxRows];
    MOE_UNROLL
    for (int row = 0; row < kAmxRows; ++row) totals[row] = load<Floats>(out + row * out_stride);
#define MOE_START(block, sum, rows, weights)                  \
  if ((block) < blocks) {                                     \
    _tile_zero(sum);                                          \
    _tile_loadd(rows, x + (block) * sizeof(Block), x_stride); \
    _tile_loadd(weights, stretch.codes[block], kLine);        \
    _tile_dpbssd(sum, rows, weights);                         \
  }
    const auto scale = [&](int block) __attribute__((always_inline)) {
      const auto scales = load<Floats>(stretch.scales[block]);
      const char* at = x + block * sizeof(Block) + offsetof(Block, scale);
      MOE_UNROLL
      for (int row = 0; row < kAmxRows; ++row, at = opaque(at + x_stride)) {
        const Floats sum = to_floats(load<Words>(sums[block % 4][row]));
        totals[row] = fma(sum, splat(load<float>(at)) * scales, totals[row]);
      }
    };
    MOE_START(0, 0, 4, 6)
    MOE_START(1, 1, 5, 7)
    for (int block = 0; block < blocks + 2; block += 2) {
      if (block < blocks) _tile_stored(0, sums[block % 4], kLine);
      MOE_START(block + 2, 0, 4, 6)
      sync_memory(sums);
      if (block) scale(block - 2);
      if (block + 1 < blocks) _tile_stored(1, sums[(block + 1) % 4], kLine);
      MOE_START(block + 3, 1, 5, 7)
      sync_memory(sums);
      if (block && block - 1 < blocks) scale(block - 1);
      if (block) lookahead.step();
    }
#undef MOE_START
    MOE_UNROLL
    for (int row = 0; row < kAmxRows; ++row) store(out + row * out_stride, totals[row]);
    shared_lookahead = lookahead;
  }
};

template <Operand kOperand>
double spin_amx(Index rounds) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) shapes.set(tile, kAmxRows);
  shapes.apply();
  rounds /= 8;  // as long as the vector loops take
  for (Index round = 0; round < rounds; ++round) {
#define MOE_FOUR(product) \
  product(0, 4, 6);       \
  product(1, 4, 7);       \
  product(2, 5, 6);       \
  product(3, 5, 7)
    if (kOperand == Operand::int8x32) {
      MOE_FOUR(_tile_dpbssd);
    } else {
      MOE_FOUR(_tile_dpbf16ps);
    }
#undef MOE_FOUR
  }
  _tile_release();
  return 2.0 * rounds * 4 * kAmxRows * kPanel * (kOperand == Operand::int8x32 ? kLine : kLine / 2);
}

}  // namespace moe::MOE_PATH
