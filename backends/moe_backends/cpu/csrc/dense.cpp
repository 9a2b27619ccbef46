#include "dense.h"

#include "threads.h"
#include "workspace.h"

namespace moe {
namespace {

// Less work than this is not worth waking a thread for.
constexpr Index kWeightsPerThread = 1 << 14, kValuesPerThread = 1 << 14;

void multiply(const Linear& linear, const Arithmetic& arithmetic, const Rows& inputs,
              const DenseCall& call, Workspace& w) {
  const Matrix& m = linear.matrix;
  std::vector<RowBlock>& blocks = w.pairs.blocks;
  blocks.clear();
  add_blocks(blocks, 0, 0, call.rows, arithmetic.task_rows());
  const bool is_narrow = m.panels() < kTaskPanels * call.threads;
  w.first_product.divide(blocks, m.panels(), call.threads, is_narrow ? 1 : kTaskPanels);

  const auto prepare = [&](Index first, Index last) {
    const Index stride = m.k * size_of(call.x_type);
    arithmetic.prepare({&m, 0, 0, m.depth, call.x + first * stride, call.x_type, inputs[first],
                        last - first, stride, inputs.stride});
  };
  const auto compute = [&](const Task& task) {
    const RowBlock& block = blocks[task.block];
    const char* rows[kAmxTaskRows];
    alignas(kLine) float out[kAmxTaskRows * kTaskColumns];
    for (int i = 0; i < block.rows; ++i) rows[i] = inputs[block.first + i];
    arithmetic.multiply({&m, 0, task.first_panel, task.panels, rows, block.rows, out, kTaskColumns,
                         following(m, blocks, task)});
    const Index column = task.first_panel * kPanel;
    for (int i = 0; i < block.rows; ++i) {
      const float *sums = out + i * kTaskColumns, one = 1;
      linear.kernels->weighted_sum(
          &sums, &one, 1, least(task.panels * kPanel, m.n - column), call.y_type,
          call.y + ((block.first + i) * m.n + column) * size_of(call.y_type));
    }
  };
  const bool prepares_alone = call.rows * m.k < kValuesPerThread;
  if (prepares_alone) prepare(0, call.rows);
  in_parallel(call.threads, [&](Worker worker) {
    if (!prepares_alone) {
      prepare(worker.first(call.rows), worker.last(call.rows));
      worker.wait_for_all();
    }
    w.first_product.work(worker.index, compute);
  });
}

}  // namespace

void run(const Linear& linear, const DenseCall& call) {
  if (call.rows == 0) return;
  const Matrix& m = linear.matrix;
  const Arithmetic arithmetic(*linear.kernels, linear.codec, linear.operand);
  const Index stride = arithmetic.input_stride(m), step = tokens_per_run(call.rows, stride);
  Workspace& w = workspace;
  const Rows inputs = {w.scratch.reserve(step * stride), stride};
  for (Index first = 0; first < call.rows; first += step) {
    DenseCall part = call;
    part.rows = least(step, call.rows - first);
    part.x += first * m.k * size_of(call.x_type), part.y += first * m.n * size_of(call.y_type);
    part.threads = std::clamp<Index>(part.rows * m.n * m.k / kWeightsPerThread, 1, call.threads);
    multiply(linear, arithmetic, inputs, part, w);
  }
}

void run(const Kernels& kernels, const Norm& norm, const char* x, char* y, Index rows,
         int threads) {
  const Index stride = norm.size * size_of(norm.type);
  in_parallel(least(rows * norm.size / kValuesPerThread, threads), [&](Worker worker) {
    for (Index row = worker.first(rows); row < worker.last(rows); ++row)
      kernels.normalize(norm, x + row * stride, y + row * stride);
  });
}

void run(const Kernels& kernels, const Rotation& first, Index tokens, Index heads, Index angle_rows,
         int threads) {
  const Index stride = first.size * size_of(first.type), rows = tokens * heads;
  in_parallel(least(rows * first.size / kValuesPerThread, threads), [&](Worker worker) {
    for (Index row = worker.first(rows); row < worker.last(rows); ++row) {
      const Index at = row * stride, angles = row / heads % angle_rows * stride;
      kernels.rotate({first.x + at, first.cos + angles, first.sin + angles, first.y + at,
                      first.type, first.size});
    }
  });
}

bool quantize(const Kernels& kernels, const Quantization& how, const char* weights, char* codes,
              char* scales, Index rows, int threads) {
  const Index scale_bytes = ceil_div(how.inputs, how.group) * size_of(how.scale_type);
  std::atomic<bool> is_finite = true;
  in_parallel(least(rows * how.inputs / kValuesPerThread, threads), [&](Worker worker) {
    for (Index row = worker.first(rows); row < worker.last(rows); ++row) {
      if (!kernels.quantize(how, weights + row * how.inputs * size_of(how.weight_type),
                            codes + row * how.inputs * how.bits / 8, scales + row * scale_bytes))
        is_finite = false;
    }
  });
  return is_finite;
}

}  // namespace moe
