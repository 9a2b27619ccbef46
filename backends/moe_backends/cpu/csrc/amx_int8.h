// Integer weights against int8 rows, on AMX.
#pragma once

#include "amx.h"

namespace moe::MOE_PATH {

// AMX takes whole tiles of rows, and `Int8Tile` the rest. Both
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
    const int share = ceil_div(2 * kStoredLines * kLine, kTaskPanels * tiles);
    const int most = m.code_bits ? kBlockIntStretch / kAmxInputs : kBlocks;
    for (Index first = 0; first < blocks; first += most) {
      const int count = least(most, blocks - first);
      const Index first_group = first / group, offset = first * kStoredLines * kLine;
      tables.read(product, m.groups(), first_group, (first + count - 1) / group - first_group + 1,
                  gain);
      for (int p = 0; p < product.panels; ++p) {
        if (m.is_narrow) {
          widen_codes(m, product.slot, product.first_panel + p, first * kAmxInputs,
                      count * kAmxInputs, 0, reinterpret_cast<char*>(stretches[p].codes));
          for (int b = 0; b < count; ++b)
            store(stretches[p].scales[b], load<Floats>(&tables.scales[b][p * kPanel]));
          continue;
        }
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
      if (m.offsets) add_offsets<Vectors::kOperand>(product, first, count, gain, tables.scales);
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

}  // namespace moe::MOE_PATH
