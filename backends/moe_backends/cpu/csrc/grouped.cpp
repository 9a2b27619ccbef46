#include "grouped.h"

#include "threads.h"
#include "transposed.h"

namespace moe {
namespace {

Index count_rows(const GroupedCall& call) {
  Index rows = 0;
  for (const auto& [slot, count] : call.counts) rows += count;
  return rows;
}

void prepare(const Arithmetic& with, const Matrix& m, const GroupedCall& call, const Rows& inputs,
             Worker worker) {
  const Index stride = m.k * size_of(call.x_type), rows = count_rows(call);
  Index start = 0;
  for (const auto& [slot, count] : call.counts) {
    const Index first = std::max(start, worker.first(rows));
    const Index last = least(start += count, worker.last(rows));
    if (first >= last) continue;
    with.prepare({&m, slot, 0, m.depth, call.x + first * stride, call.x_type, inputs[first],
                  last - first, stride, inputs.stride});
  }
  worker.wait_for_all();
}

struct RowList {
  RowList(const Rows& inputs, Index first, int count) {
    for (int i = 0; i < count; ++i) rows[i] = inputs[first + i];
  }
  const char* rows[kAmxTaskRows];
};

// Undoes what `InputReader` does to a row, for `count` of the matrix's inputs from `first` on.
void store_inputs(const Matrix& m, Index slot, Index first, Index count, const float* from,
                  float* row) {
  if (!m.transforms_input()) return void(std::memcpy(row + first, from, 4 * count));
  for (Index at = first; at < first + count; ++at) {
    const Index k = m.input_order ? load<std::int32_t>(m.input_order[slot] + 4 * at) : at;
    row[k] = from[at - first] * (m.input_scale ? load<float>(m.input_scale[slot] + 4 * k) : 1);
  }
}

}  // namespace

void run(const Linear& linear, const GroupedCall& call) {
  const Matrix& m = linear.matrix;
  const Operand form = call.x_type == Scalar::bf16 ? linear.operand : for_fp32(linear.operand);
  const Arithmetic with(*linear.kernels, linear.codec, form);
  Workspace& w = workspace;
  std::vector<RowBlock>& blocks = w.pairs.blocks;
  blocks.clear();
  Index rows = 0;
  for (const auto& [slot, count] : call.counts)
    add_blocks(blocks, slot, rows, count, with.task_rows()), rows += count;
  const Rows inputs = {w.scratch.reserve(rows * with.input_stride(m)), with.input_stride(m)};
  w.first_product.divide(blocks, m.panels(), call.threads, kTaskPanels);

  in_parallel(call.threads, [&](Worker worker) {
    prepare(with, m, call, inputs, worker);
    w.first_product.work(worker.index, [&](const Task& task) {
      const RowBlock& block = blocks[task.block];
      alignas(kLine) TaskOutput out;
      with.multiply({&m, block.slot, task.first_panel, task.panels,
                     RowList(inputs, block.first, block.rows).rows, block.rows, out, kTaskColumns,
                     following(m, blocks, task)});
      const Index column = task.first_panel * kPanel;
      for (int i = 0; i < block.rows; ++i) {
        std::memcpy(call.y + (block.first + i) * m.n + column, out + i * kTaskColumns,
                    4 * least(task.panels * kPanel, m.n - column));
      }
    });
  });
}

void run_transposed(const Linear& linear, const GroupedCall& call) {
  const Matrix& m = linear.matrix;
  const Transposed back(*linear.kernels, call.x_type, m.n);
  Workspace& w = workspace;
  std::vector<RowBlock>& experts = w.pairs.blocks;
  experts.clear();
  Index rows = 0;
  for (const auto& [slot, count] : call.counts)
    add_blocks(experts, slot, rows, count, kWholeExperts), rows += count;
  const Index stride = back.input_stride();
  const Rows inputs = {w.scratch.reserve(rows * stride + call.threads * back.bytes()), stride};
  w.first_product.divide(experts, ceil_div(m.k, kPanel), call.threads, kTaskPanels);

  in_parallel(call.threads, [&](Worker worker) {
    prepare(back.with, back.shape, call, inputs, worker);
    char* const staged = inputs[rows] + worker.index * back.bytes();
    w.first_product.work(worker.index, [&](const Task& task) {
      const RowBlock& expert = experts[task.block];
      const Index column = task.first_panel * kPanel, columns = least(kTaskColumns, m.k - column);
      back.stage(linear, expert.slot, column, 0, staged);
      alignas(kLine) TaskOutput out;
      in_blocks(expert.first, expert.rows, back.with.task_rows(), [&](Index first, int count) {
        back.multiply(staged, task.panels, RowList(inputs, first, count).rows, count, out,
                      kTaskColumns);
        for (int i = 0; i < count; ++i) {
          store_inputs(m, expert.slot, column, columns, out + i * kTaskColumns,
                       call.y + (first + i) * m.k);
        }
      });
    });
  });
}

}  // namespace moe
