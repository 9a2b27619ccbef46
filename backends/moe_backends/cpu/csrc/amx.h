// What the products on AMX share. Its eight tiles each hold up to 16 lines. Sixteen lines of a
// panel are already in the form that it multiplies by, so it reads the same weights as every other
// path.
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
  std::uintptr_t address = 0;
  Index stride = 0;
  int lines = 0, line_step = 0;

  Lookahead() = default;
  // Each step moves `bytes` along each stream. Less than a line asks for the same one again.
  MOE_INLINE Lookahead(std::uintptr_t start, Index apart, int bytes)
      : address(start),
        stride(apart),
        lines(ceil_div(bytes, kLine)),
        line_step(ceil_div(bytes, lines)) {}

  MOE_INLINE void step() {
    for (int i = 0; i < lines; ++i, address += line_step) {
      MOE_UNROLL
      for (int p = 0; p < kTaskPanels; ++p) prefetch(address + p * stride);
    }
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
