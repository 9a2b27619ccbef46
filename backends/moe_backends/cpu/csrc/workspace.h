// What a calling thread keeps between calls, and how the drivers lay rows out in it.
#pragma once

#include "memory.h"
#include "schedule.h"

namespace moe {

// The tokens of one run take no more scratch memory than this, unless a single one does.
constexpr Index kScratchBytes = Index{64} << 20;

struct Workspace {
  Buffer scratch;
  SortedPairs pairs;
  Division first_product, second_product;
  std::vector<const float*> summed_rows;  // [threads, top_k], padded
  std::vector<float> summed_weights, row_weights;
};

inline thread_local Workspace workspace;

// How many of `tokens` to take at a time, so that the runs are near-equal and fit the scratch.
inline Index tokens_per_run(Index tokens, Index bytes_per_token) {
  const Index most = std::max<Index>(1, kScratchBytes / bytes_per_token);
  return ceil_div(tokens, ceil_div(tokens, most));
}

struct Rows {
  char* data = nullptr;
  Index stride = 0;
  char* operator[](Index row) const { return data + row * stride; }
  float* floats(Index row) const { return reinterpret_cast<float*>((*this)[row]); }
};

// An odd number of lines, so that the rows of a tile fall into different cache sets.
inline Index row_stride(Index bytes) { return (ceil_div(bytes, kLine) | 1) * kLine; }

// The form for fp32 rows, such as the hidden ones, since rounding those would cost accuracy.
inline Operand for_fp32(Operand input) {
  if (input == Operand::bf16x32) return Operand::split_f32x32;
  return input == Operand::bf16 ? Operand::f32 : input;
}

// The kernels of one product.
struct Arithmetic {
  Arithmetic(const Kernels& kernels, Codec codec, Operand form)
      : operand(form),
        multiply(kernels.multiply[int(form)][int(codec)]),
        prepare(kernels.prepare[int(form)]),
        uses_amx(kernels.uses_amx[int(form)][int(codec)]) {}

  Index input_stride(const Matrix& m) const { return row_stride(operand_bytes(operand, m.depth)); }
  int task_rows() const { return uses_amx ? kAmxTaskRows : kTaskRows; }

  Operand operand;
  void (*multiply)(const Product&);
  void (*prepare)(const Inputs&);
  bool uses_amx;
};

// Where the weights of the task after this one start.
inline std::uintptr_t following(const Matrix& m, const std::vector<RowBlock>& blocks,
                                const Task& task) {
  const Index panel = task.first_panel + task.panels;
  if (panel < m.panels()) return m.address(blocks[task.block].slot, panel);
  return m.address(blocks[least(task.block + 1, blocks.size() - 1)].slot, 0);
}

}  // namespace moe
