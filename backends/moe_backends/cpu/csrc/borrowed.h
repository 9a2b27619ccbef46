// Borrowed weights that dots.h cannot take are put into lines as they are read, a cacheful at a
// time. They then meet the same tiles as packed weights.
#pragma once

#include "tile.h"

namespace moe::MOE_PATH {

// `outputs` x `inputs` elements of a borrowed matrix.
struct Patch {
  const char* data;
  Index n_step, k_step;
  int outputs, inputs;
  Index ahead;  // bytes from here to the patch that is read next
};

template <Codec kCodec>
struct Borrowed {
  static constexpr int kDepth = inputs_per_line(kCodec), kSize = 4 / kDepth;

  // Writes whole panels of whole lines, padded with zeros.
  static void pack(const Patch& patch, char* to, Index panel_stride) {
    const int panels = patch.outputs / kPanel;
    int done = 0;  // inputs of the whole panels
    if (patch.n_step == kSize) {
      done = interleave<1>(patch, panels, to, panel_stride);
    } else if (patch.n_step == 2 * kSize) {
      done = interleave<2>(patch, panels, to, panel_stride);
    }
    for (int n = 0; n < round_up(patch.outputs, kPanel); ++n) {
      for (int k = n < panels * kPanel ? done : 0; k < round_up(patch.inputs, kDepth); ++k) {
        const int column = n % kPanel, way = k % kDepth;
        const int place = kCodec == Codec::f16 ? way * kPanel + column : column * kDepth + way;
        char* element = to + n / kPanel * panel_stride + k / kDepth * kLine + place * kSize;
        if (n < patch.outputs && k < patch.inputs) {
          std::memcpy(element, patch.data + n * patch.n_step + k * patch.k_step, kSize);
        } else {
          std::memset(element, 0, kSize);
        }
      }
    }
  }

 private:
  static MOE_INLINE void prefetch_from(const Patch& patch, const char* at) {
    prefetch(reinterpret_cast<std::uintptr_t>(at) + patch.ahead);
  }

  // Each lane of `lanes` holds one output's share of the line.
  static MOE_INLINE void store_lanes(char* line, int v, Words lanes) {
    if (kCodec != Codec::f16) return store(line + v * kVectorBytes, lanes);
    store(line + 2 * v * kLanes, __builtin_convertvector(lanes, LaneHalves));
    store(line + 2 * (kPanel + v * kLanes), __builtin_convertvector(lanes >> 16, LaneHalves));
  }

  // Outputs are contiguous, or alternate with another matrix's. Returns how many inputs it did.
  template <int kStride>
  static MOE_INLINE int interleave(const Patch patch, int panels, char* to, Index panel_stride) {
    const int lines = patch.inputs / kDepth;
    for (int line = 0; line < lines; ++line) {
      for (int p = 0; p < panels; ++p) {
        const char* from = patch.data + line * kDepth * patch.k_step + p * kPanel * kStride * kSize;
        for (int way = 0; way < kDepth; ++way) prefetch_from(patch, from + way * patch.k_step);
        MOE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Words lanes = outputs<kStride>(from, v);
          if (kDepth == 2) lanes |= outputs<kStride>(from + patch.k_step, v) << 16;
          store_lanes(to + p * panel_stride + line * kLine, v, lanes);
        }
      }
    }
    return lines * kDepth;
  }

  template <int kStride>
  static MOE_INLINE Words outputs(const char* panel, int v) {
    const char* from = panel + v * kLanes * kStride * kSize;
    if (kStride == 1) return kSize == 4 ? load<Words>(from) : load_halves(from);
    Words lanes = {};
    if (kSize == 4) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = load<std::uint32_t>(from + 8 * lane);
      return lanes;
    }
    // The element after a matrix's last may not exist, so no load may reach past it.
    return v > 0 ? load<Words>(from - 2) >> 16 : load_even_halves(from);
  }
};

}  // namespace moe::MOE_PATH
