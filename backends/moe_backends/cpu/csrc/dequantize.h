// A backward pass sums along a matrix's outputs, where its scales vary. So a few of its inputs are
// dequantized into panels of the transposed matrix, which the usual tiles then multiply by.
#pragma once

#include "multiply.h"

namespace moe::MOE_PATH {

using Patch16 = float[kTaskColumns][kPanel];  // [inputs, a panel's outputs]

// `count` inputs of source panel `p` of `product`, whose tables start at `first_group`.
template <class C>
MOE_INLINE void dequantize(const Product& product, int p, Index first, int count, Index first_group,
                           const GroupTables& tables, const float (*offsets)[kTaskColumns],
                           Patch16& to) {
  constexpr int kDepth = inputs_per_line(C::kCodec);
  const Matrix& m = *product.matrix;
  const Index panel = product.first_panel + p;
  alignas(kLine) char bytes[kTaskColumns * kPanel];
  const char* line = reinterpret_cast<const char*>(m.address(product.slot, panel));
  line += first / kDepth * kLine;
  if (m.is_narrow) widen_codes(m, product.slot, panel, first, count, C::kMiddle, bytes), line = bytes;
  Index g = 0, group_end = m.group ? (first_group + 1) * m.group - first : count;
  for (int k = 0; k < count; k += kDepth, line += kLine) {
    if (k == group_end) ++g, group_end += m.group;
    if (!m.is_narrow) prefetch(reinterpret_cast<std::uintptr_t>(line) + m.panel_stride);
    MOE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int column = p * kPanel + v * kLanes;
      const auto* zeros = reinterpret_cast<const char*>(&tables.zeros[m.zeros ? g : 0][column]);
      const auto scale = load<Floats>(&tables.scales[g][column]);
      const Floats offset = offsets ? load<Floats>(&offsets[g][column]) : Floats{};
      MOE_UNROLL
      for (int step = 0; step < C::kSteps; ++step) {
        const Words bits = C::fetch(line, v, step, zeros);
        MOE_UNROLL
        for (int way = 0; way < C::kWays; ++way) {
          store(&to[k + step * C::kWays + way][v * kLanes],
                fma(C::widen(bits, way, zeros), scale, offset));
        }
      }
    }
  }
  std::memset(to + count, 0, (kTaskColumns - count) * sizeof to[0]);
}

// Writes the patch as 16 lines of fp32, or 8 of bf16, in each of four panels.
template <bool kToBf16, bool kIsExact = false>
MOE_INLINE void store_transposed(const Patch16& patch, char* to, Index panel_stride) {
  constexpr int kLines = kToBf16 ? 2 : 4;  // for four outputs
  const auto pair = [](Words low, Words high) __attribute__((always_inline)) {
    if (kIsExact) return low >> 16 | high;
    // Ties go away from zero.
    const auto rounded = [](Words bits) { return bits + (0x8000 & (Words)((Floats)bits == (Floats)bits)); };
    return rounded(low) >> 16 | (rounded(high) & 0xFFFF0000);
  };
  for (int k = 0; k < kTaskColumns; k += 4) {
    char* const quads = to + k / kPanel * panel_stride + k % kPanel * 4;
    MOE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Words in[4], out[4];
      MOE_UNROLL
      for (int i = 0; i < 4; ++i) in[i] = load<Words>(&patch[k + i][v * kLanes]);
      MOE_UNROLL
      for (int i = 0; i < 4; ++i)
        out[i] = zip(zip(in[0], in[2], i / 2), zip(in[1], in[3], i / 2), i % 2);
      if (kToBf16) out[0] = pair(out[0], out[1]), out[1] = pair(out[2], out[3]);
      MOE_UNROLL
      for (int quad = 0; quad < kLanes / 4; ++quad) {
        MOE_UNROLL
        for (int i = 0; i < kLines; ++i) {
          std::memcpy(quads + ((v * kLanes / 4 + quad) * kLines + i) * kLine,
                      reinterpret_cast<const char*>(&out[i]) + 16 * quad, 16);
        }
      }
    }
  }
}

template <class C>
void transpose(const Transposition& job) {
  const Matrix& m = *job.matrix;
  const float gain = C::kGain * (m.factor ? load<float>(m.factor[job.slot]) : 1);
  const int count = least(kTaskColumns, m.depth - job.first);
  const Index first_group = m.group ? job.first / m.group : 0;
  const int groups = m.group ? (job.first + count - 1) / m.group + 1 - first_group : 1;
  GroupTables tables;
  tables.set_defaults(gain, C::kMiddle);
  alignas(kLine) float offsets[kBlockIntGroups][kTaskColumns];
  alignas(kLine) Patch16 patch;
  for (Index panel = 0; panel < m.panels(); panel += kTaskPanels) {
    Product part = {};
    part.matrix = &m, part.slot = job.slot, part.first_panel = panel;
    part.panels = least(kTaskPanels, m.panels() - panel);
    if (m.scales) tables.read(part, m.groups(), first_group, groups, gain);
    if (m.offsets) read_offsets(part, first_group, groups, gain, tables.scales, offsets);
    for (int p = 0; p < part.panels; ++p) {
      dequantize<C>(part, p, job.first, count, first_group, tables, m.offsets ? offsets : nullptr,
                    patch);
      char* const lines = job.to + (panel + p) * kPanel * kPanel * size_of(job.type);
      if (job.type == Scalar::bf16) {
        store_transposed<true, C::kCodec == Codec::bf16>(patch, lines, job.panel_stride);
      } else {
        store_transposed<false>(patch, lines, job.panel_stride);
      }
    }
  }
}

}  // namespace moe::MOE_PATH
