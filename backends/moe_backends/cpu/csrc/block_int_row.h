// One int8 row against block integers, as in decoding. It only waits for memory, so codes, scales
// and offsets are all read in one pass, with nothing staged. The bits are those of `multiply`.
#pragma once

#include "block_int.h"

namespace moe::MOE_PATH {

template <int kGroup, int kBits, bool kIsNonlinear>
struct BlockIntRow {
  static constexpr int kLow = kBits < 4 ? 2 : 4, kHigh = kBits - kLow, kSteps = kGroup / 4;
  static constexpr int V = kTaskPanels * kPanelVectors;
  // What `codes` adds to each level.
  static constexpr int kBias = !kIsNonlinear ? 1 << (kBits - 1) : kByteDotIsUnsigned ? 128 : 0;

  // The scales or the offsets of a task's panels, which lie together before the next task's.
  struct Levels {
    const char *coarse, *fine;
    Index groups, supers;

    MOE_INLINE Levels(const Product& product, PerSlot halves, PerSlot bytes) {
      groups = product.matrix->groups(), supers = ceil_div(groups, product.matrix->subgroups);
      coarse = halves ? halves[product.slot] + product.first_panel * supers * 2 * kPanel : nullptr;
      fine = bytes ? bytes[product.slot] + product.first_panel * groups * kPanel : nullptr;
    }

    MOE_INLINE void ask_for_next_task(Index super, bool is_new, Index g) const {
      const auto next = reinterpret_cast<std::uintptr_t>(coarse) + (supers + super) * 2 * kLine;
      if (is_new) prefetch(next), prefetch(next + kLine);
      if (fine) prefetch(reinterpret_cast<std::uintptr_t>(fine) + (groups + g) * kLine);
    }

    MOE_INLINE Floats read(int v, Index super, Index g) const {
      const int p = v / kPanelVectors, part = v % kPanelVectors;
      const Floats unit = load_scales<Scalar::f16>(coarse + (p * supers + super) * 2 * kPanel, part);
      if (!fine) return unit;
      return unit * to_floats(load_signed_bytes(fine + (p * groups + g) * kPanel + part * kLanes));
    }
  };

  static MOE_INLINE Words codes(const char* low, const char* high, int step) {
    Words bits = fields<kLow, 0>(low, step);
    if constexpr (kHigh > 0) bits |= fields<kHigh, kLow>(high, step);
    return kIsNonlinear ? look_up(nonlinear_levels(kBias), bits) : bits;
  }

  // `sum` plus one group's products, from step `first` of 32 inputs.
  static MOE_INLINE Words dot(const char* low, const char* high, int first, const std::int8_t* x,
                              Words sum) {
    // Without a byte dot product, this many steps fit 16-bit sums.
    constexpr int kRun = least(kSteps, 128 >> kBits);
    UShorts halves = {};
    MOE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words w = codes(low, high, first + step);
      const Words inputs = splat_word(load<std::uint32_t>(x + 4 * step));
      if constexpr (kHasByteDot || kIsNonlinear) {
        sum = dot_bytes(w, inputs, sum);
      } else {
        halves += dot_byte_pairs<true>(w, inputs);
        if ((step + 1) % kRun == 0)
          sum += dot_shorts((Words)halves, splat_word(0x10001)), halves = UShorts{};
      }
    }
    return sum;
  }

  __attribute__((noinline)) static void run(const Product& product) {
    const Matrix& m = *product.matrix;
    const auto* row = reinterpret_cast<const Int8Block<kGroup>*>(product.rows[0]);
    const Index units = m.depth / 32, subgroups = m.subgroups;
    const Index first = m.place(product.first_panel) * units, apart = m.band_panels() * units;
    const char* low = m.codes[product.slot] + first * kLow * kLine;
    const char* high = kHigh ? m.high[product.slot] + first * kHigh * kLine : low;
    const Levels scales(product, m.scales, m.subscales), offsets(product, m.offsets, m.suboffsets);
    Floats out[V], from_offsets[V];
    MOE_UNROLL
    for (int v = 0; v < V; ++v)
      out[v] = load<Floats>(product.out + v * kLanes), from_offsets[v] = Floats{};
    for (Index unit = 0, g = 0, super = 0, used = 0; unit < units;) {
      MOE_UNROLL
      for (int part = 0; part < 32 / kGroup; ++part, ++g) {
        const int input_sum = row[g].sums[0] + row[g].sums[1];
        scales.ask_for_next_task(super, !used, g);
        if (offsets.coarse) offsets.ask_for_next_task(super, !used, g);
        MOE_UNROLL
        for (int v = 0; v < V; ++v) {
          const Index own = v / kPanelVectors * apart * kLine, at = v % kPanelVectors * kVectorBytes;
          const char *lows = low + own * kLow + at, *highs = high + own * kHigh + at;
          MOE_UNROLL
          for (int i = 0; i < kBits; ++i) {
            const char* line = i < kLow ? lows + i * kLine : highs + (i - kLow) * kLine;
            if (!part && !at) prefetch(reinterpret_cast<std::uintptr_t>(line) + 2 * kNearAhead);
          }
          const Words sum =
              dot(lows, highs, part * kSteps, row[g].codes, splat_word(-kBias * input_sum));
          const Floats scale = scales.read(v, super, g);
          out[v] = fma(to_floats(sum), scale * row[g].scale, out[v]);
          if (!offsets.coarse) continue;
          const Floats offset = fma(scale, splat(1 << (kBits - 1)), offsets.read(v, super, g));
          from_offsets[v] = fma(offset, splat(input_sum * row[g].scale), from_offsets[v]);
        }
        if (++used == subgroups) used = 0, ++super;
      }
      low += kLow * kLine, high += kHigh * kLine;
      if ((++unit % (kBlockIntStretch / 32) == 0 || unit == units) && offsets.coarse) {
        MOE_UNROLL
        for (int v = 0; v < V; ++v) out[v] += from_offsets[v], from_offsets[v] = Floats{};
      }
    }
    MOE_UNROLL
    for (int v = 0; v < V; ++v) store(product.out + v * kLanes, out[v]);
  }
};

// For a whole task, with a panel in each band.
template <int kGroup, int kBits = 2>
MOE_INLINE void add_block_int_row(const Product& product) {
  const Matrix& m = *product.matrix;
  if constexpr (kBits < 6) {
    if (m.code_bits != kBits) return add_block_int_row<kGroup, kBits + 1>(product);
  }
  if (kBits == 4 && m.is_nonlinear) return BlockIntRow<kGroup, 4, true>::run(product);
  BlockIntRow<kGroup, kBits, false>::run(product);
}

}  // namespace moe::MOE_PATH
