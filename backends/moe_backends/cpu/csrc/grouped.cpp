#include "grouped.h"

#include "threads.h"
#include "workspace.h"

namespace moe {
namespace {

using TaskOutput = float[kAmxTaskRows * kTaskColumns];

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

void multiply(const Arithmetic& with, Product product, const Rows& inputs, Index first_row) {
  const char* rows[kAmxTaskRows];
  for (int i = 0; i < product.num_rows; ++i) rows[i] = inputs[first_row + i];
  product.rows = rows;
  with.multiply(product);
}

// Undoes what `InputReader` does to a row, for `count` of the matrix's inputs from `first` on.
void store_inputs(const Matrix& m, Index slot, Index first, Index count, const float* from,
                  float* row) {
  if (!m.transforms_input()) return void(std::memcpy(row + first, from, 4 * count));
  for (Index at = first; at < first + count; ++at) {
    const Index k = m.input_order ? load<std::int32_t>(m.input_order[slot] + 4 * at) : at;
    row[k] = from[at - first] * (m.input_scale ? load<float>(m.input_scale[slot] + 4 * k) : 1);
  }
}

Arithmetic transposed_arithmetic(const Kernels& kernels, Scalar type) {
  for (const Operand form : {Operand::bf16x32, Operand::bf16}) {
    if (type == Scalar::bf16 && kernels.multiply[int(form)][int(Codec::bf16)])
      return {kernels, Codec::bf16, form};
  }
  return {kernels, Codec::f32, Operand::f32};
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
      multiply(with,
               {&m, block.slot, task.first_panel, task.panels, nullptr, block.rows, out,
                kTaskColumns, following(m, blocks, task)},
               inputs, block.first);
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
  const Arithmetic with = transposed_arithmetic(*linear.kernels, call.x_type);
  const Scalar type = with.operand == Operand::f32 ? Scalar::f32 : Scalar::bf16;
  Matrix staged;  // each thread's has one task's columns
  staged.n = kTaskColumns, staged.k = m.n, staged.depth = round_up(m.n, kPanel);
  staged.panel_stride = row_stride(staged.depth * kPanel * size_of(type));
  Workspace& w = workspace;
  std::vector<RowBlock>& experts = w.pairs.blocks;
  experts.clear();
  Index rows = 0;
  for (const auto& [slot, count] : call.counts)
    experts.push_back({slot, rows, int(count)}), rows += count;
  const Index stride = with.input_stride(staged), staged_bytes = kTaskPanels * staged.panel_stride;
  const Rows inputs = {w.scratch.reserve(rows * stride + call.threads * staged_bytes), stride};
  w.first_product.divide(experts, ceil_div(m.k, kPanel), call.threads, kTaskPanels);

  in_parallel(call.threads, [&](Worker worker) {
    prepare(with, staged, call, inputs, worker);
    Matrix own = staged;
    char* const panels = inputs[rows] + worker.index * staged_bytes;
    own.codes.data = panels;
    w.first_product.work(worker.index, [&](const Task& task) {
      const RowBlock& expert = experts[task.block];
      const Index column = task.first_panel * kPanel, columns = least(kTaskColumns, m.k - column);
      linear.kernels->transpose[int(linear.codec)](
          {&m, expert.slot, column, type, panels, own.panel_stride});
      alignas(kLine) TaskOutput out;
      for (Index done = 0; done < expert.rows; done += with.task_rows()) {
        const int count = least(with.task_rows(), expert.rows - done);
        multiply(with, {&own, 0, 0, task.panels, nullptr, count, out, kTaskColumns, own.address(0, 0)},
                 inputs, expert.first + done);
        for (int i = 0; i < count; ++i) {
          store_inputs(m, expert.slot, column, columns, out + i * kTaskColumns,
                       call.y + (expert.first + done + i) * m.k);
        }
      }
    });
  });
}

}  // namespace moe
