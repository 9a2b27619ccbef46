// What BlockIntFormat adds to integer weights: odd code widths, two levels of scales, and offsets.
//
// Codes enter a product less the middle of their range, as all integer codes do. So with an offset,
// a group adds (offset + middle * scale) * (the sum of its inputs) to each output.
#pragma once

#include "rows.h"

namespace moe::MOE_PATH {

// Such a matrix is taken this many inputs at a time. That is part of the arithmetic.
constexpr int kBlockIntStretch = 256;
constexpr int kBlockIntGroups = kBlockIntStretch / 16;

// Step `step` of 32 inputs whose codes have kWidth bits: a byte for each of four inputs, moved
// up by kUp bits.
template <int kWidth, int kUp>
MOE_INLINE Words fields(const char* lines, int step) {
  constexpr int kSteps = 8 / kWidth;
  const Words bits = load<Words>(lines + step / kSteps * kLine);
  const int down = step % kSteps * kWidth - kUp;
  return (down < 0 ? bits << -down : bits >> down) & ((1u << kWidth) - 1) * (0x01010101u << kUp);
}

MOE_INLINE Words nonlinear_levels(std::uint8_t bias) {
  return (Words)((Bytes)repeat_quad(0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535) + bias);
}

// Writes a panel's levels for some inputs, plus `bias`, as lines of bytes.
template <int kBits = 2>
MOE_INLINE void widen_codes(const Matrix& m, Index slot, Index panel, Index first, int inputs,
                            std::uint8_t bias, char* to) {
  if constexpr (kBits < 6) {
    if (m.code_bits != kBits) return widen_codes<kBits + 1>(m, slot, panel, first, inputs, bias, to);
  }
  constexpr int kLow = kBits < 4 ? 2 : 4, kHigh = kBits - kLow;
  const Index unit = (m.place(panel) * m.depth + first) / 32;
  const char* low = m.codes[slot] + unit * kLow * kLine;
  const char* high = kHigh ? m.high[slot] + unit * kHigh * kLine : low;
  const std::uint8_t shift = bias - (1 << (kBits - 1));
  const Words levels = nonlinear_levels(bias);
  const bool is_nonlinear = kBits == 4 && m.is_nonlinear;
  for (int at = 0; at < inputs; at += 32, low += kLow * kLine, high += kHigh * kLine) {
    // A panel is followed by the next task's, so this always asks for what comes next.
    constexpr int kAhead = kBlockIntStretch / 32 * kLine;
    MOE_UNROLL
    for (int i = 0; i < kBits; ++i) {
      const char* next = i < kLow ? low + i * kLine : high + (i - kLow) * kLine;
      prefetch(reinterpret_cast<std::uintptr_t>(next) + (i < kLow ? kLow : kHigh) * kAhead);
    }
    MOE_UNROLL
    for (int v = 0; v < kLine; v += kVectorBytes) {
      Words steps[8];
      MOE_UNROLL
      for (int step = 0; step < 8; ++step) {
        steps[step] = fields<kLow, 0>(low + v, step);
        if constexpr (kHigh > 0) steps[step] |= fields<kHigh, kLow>(high + v, step);
      }
      MOE_UNROLL
      for (int step = 0; step < 8; ++step) {
        store(to + (at / 4 + step) * kLine + v,
              is_nonlinear ? look_up(levels, steps[step]) : (Words)((Bytes)steps[step] + shift));
      }
    }
  }
}

// Fills table[g][column] with the scales or the offsets of `count` groups, times `gain`.
MOE_INLINE void read_levels(const Product& product, PerSlot coarse, PerSlot fine, Index first,
                            int count, float gain, float (*table)[kTaskColumns]) {
  const Matrix& m = *product.matrix;
  const Index groups = m.groups(), supers = ceil_div(groups, m.subgroups);
  const Index first_super = first / m.subgroups, first_used = first % m.subgroups;
  for (int p = 0; p < product.panels; ++p) {
    const Index panel = product.first_panel + p;
    const char* halves = coarse[product.slot] + (panel * supers + first_super) * 2 * kPanel;
    const char* bytes = fine ? fine[product.slot] + (panel * groups + first) * kPanel : nullptr;
    const auto ask_for_next_task = [](const char* here, Index panel_bytes) {
      prefetch(reinterpret_cast<std::uintptr_t>(here) + kTaskPanels * panel_bytes);
    };
    for (int g = 0, used = first_used; g < count; halves += 2 * kPanel, used = 0) {
      ask_for_next_task(halves, supers * 2 * kPanel);
      Floats units[kPanelVectors];
      MOE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        units[v] = load_scales<Scalar::f16>(halves, v) * gain;
      for (const int end = least(count, g + m.subgroups - used); g < end; ++g) {
        if (bytes && g % 4 == 0) ask_for_next_task(bytes + g * kPanel, groups * kPanel);
        MOE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats values = units[v];
          if (bytes) values *= to_floats(load_signed_bytes(bytes + g * kPanel + v * kLanes));
          store(&table[g][p * kPanel + v * kLanes], values);
        }
      }
    }
  }
}

// Of group `g` of a row. Int8 blocks are as long as the groups.
template <Operand kOperand>
MOE_INLINE float input_sum(const char* row, Index g, Index group) {
  if constexpr (kOperand == Operand::f32) {
    Floats sum = {};
    for (Index at = 0; at < group; at += kLanes) sum += load<Floats>(row + 4 * (g * group + at));
    return fold_lanes(sum, kAdd)[0];
  } else {
    const auto& block = reinterpret_cast<const Int8Block<inputs_per_block(kOperand)>*>(row)[g];
    return (block.sums[0] + block.sums[1]) * block.scale;
  }
}

// What `count` groups add to their centred codes. Their `scales` are multiplied by `gain`.
MOE_INLINE void read_offsets(const Product& product, Index first, int count, float gain,
                             const float (*scales)[kTaskColumns], float (*offsets)[kTaskColumns]) {
  const Matrix& m = *product.matrix;
  read_levels(product, m.offsets, m.suboffsets, first, count, 1, offsets);
  const Floats middle = splat((1 << (m.code_bits - 1)) / gain);
  for (int g = 0; g < count; ++g) {
    for (int c = 0; c < product.panels * kPanel; c += kLanes)
      store(&offsets[g][c], fma(load<Floats>(&scales[g][c]), middle, load<Floats>(&offsets[g][c])));
  }
}

// Ends a stretch with what its groups' offsets add.
template <Operand kOperand>
void add_offsets(const Product& product, Index first, int count, float gain,
                 const float (*scales)[kTaskColumns]) {
  const Matrix& m = *product.matrix;
  const int columns = product.panels * kPanel;
  alignas(kLine) float offsets[kBlockIntGroups][kTaskColumns];
  read_offsets(product, first, count, gain, scales, offsets);
  for (int row = 0; row < product.num_rows; ++row) {
    float sums[kBlockIntGroups], *out = product.out + row * product.out_stride;
    for (int g = 0; g < count; ++g)
      sums[g] = input_sum<kOperand>(product.rows[row], first + g, m.group);
    for (int c = 0; c < columns; c += kLanes) {
      Floats total = {};
      for (int g = 0; g < count; ++g)
        total = fma(load<Floats>(&offsets[g][c]), splat(sums[g]), total);
      store(out + c, load<Floats>(out + c) + total);
    }
  }
}

}  // namespace moe::MOE_PATH
