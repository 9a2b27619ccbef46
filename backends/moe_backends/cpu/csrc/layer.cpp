#include "layer.h"

#include "memory.h"
#include "schedule.h"
#include "threads.h"

namespace moe {
namespace {

struct Workspace {
  Buffer scratch;
  SortedPairs pairs;
  Division first_product, second_product;
  std::vector<const float*> summed_rows;  // [threads, top_k], padded
  std::vector<float> summed_weights;
};

thread_local Workspace workspace;

struct Rows {
  char* data = nullptr;
  Index stride = 0;
  char* operator[](Index row) const { return data + row * stride; }
  float* floats(Index row) const { return reinterpret_cast<float*>((*this)[row]); }
};

// An odd number of lines, so that the rows of a tile fall into different cache sets.
Index row_stride(Index bytes) { return (ceil_div(bytes, kLine) | 1) * kLine; }

struct Arithmetic {
  Arithmetic(const Experts& experts, Operand form)
      : operand(form),
        multiply(experts.kernels->multiply[int(form)][int(experts.codec)]),
        prepare(experts.kernels->prepare[int(form)]) {}

  Index input_stride(const Matrix& m) const { return row_stride(operand_bytes(operand, m.depth)); }

  Operand operand;
  void (*multiply)(const Product&);
  void (*prepare)(const Matrix&, Index, const char*, Scalar, char*);
};

// A run of tokens small enough for the scratch memory.
class Chunk {
 public:
  Chunk(const Experts& experts, Index top_k)
      : e_(experts),
        top_k_(top_k),
        first_(e_, e_.operand),
        // The input is bf16 already. The hidden rows are not, and rounding them would cost
        // accuracy.
        second_(e_, e_.operand == Operand::bf16 ? Operand::f32 : e_.operand),
        inputs_per_row_(e_.gate.transforms_input()) {
    gate_input_.stride = first_.input_stride(e_.gate);
    if (inputs_per_row_ && e_.activation.is_gated()) up_input_.stride = first_.input_stride(e_.up);
    hidden_.stride = row_stride(e_.gate.panels() * kLine);
    if (second_.operand != Operand::f32 || e_.down.transforms_input())
      down_input_.stride = second_.input_stride(e_.down);
    output_.stride = row_stride(e_.down.panels() * kLine);
  }

  Index bytes_per_token() const {
    const Index per_row = up_input_.stride + hidden_.stride + down_input_.stride + output_.stride;
    return gate_input_.stride * (inputs_per_row_ ? top_k_ : 1) + per_row * top_k_;
  }

  void place(char* scratch, Index tokens) {
    for (Rows* rows : {&gate_input_, &up_input_, &hidden_, &down_input_, &output_}) {
      rows->data = scratch;
      scratch += rows->stride * tokens * (rows != &gate_input_ || inputs_per_row_ ? top_k_ : 1);
    }
  }

  void run(const Call& call, Workspace& w) const {
    w.pairs.sort(call.ids, call.tokens, top_k_, e_.slots);
    w.first_product.divide(w.pairs.blocks, e_.gate.panels(), call.threads);
    w.second_product.divide(w.pairs.blocks, e_.down.panels(), call.threads);
    const Index list_size = top_k_ + kPanel;  // keeps the threads' lists on separate lines
    w.summed_rows.resize(call.threads * list_size),
        w.summed_weights.resize(call.threads * list_size);

    in_parallel(call.threads, [&](Worker worker) {
      prepare_inputs(call, w.pairs, worker);
      worker.wait_for_all();
      w.first_product.work(worker.index, [&](const Task& task) { gate_and_up(w.pairs, task); });
      worker.wait_for_all();
      if (down_input_.stride) {
        prepare_hidden(w.pairs, worker);
        worker.wait_for_all();
      }
      w.second_product.work(worker.index, [&](const Task& task) { down(w.pairs, task); });
      worker.wait_for_all();
      const Index list = worker.index * list_size;
      sum(call, w.pairs, worker, &w.summed_rows[list], &w.summed_weights[list]);
    });
  }

 private:
  void prepare_inputs(const Call& call, const SortedPairs& pairs, Worker worker) const {
    const Index count = inputs_per_row_ ? pairs.token_of_row.size() : call.tokens;
    for (Index i = worker.first(count); i < worker.last(count); ++i) {
      const Index token = inputs_per_row_ ? pairs.token_of_row[i] : i;
      const Index slot = inputs_per_row_ ? pairs.slot_of_row[i] : 0;
      const char* x = call.x + token * e_.gate.k * size_of(call.x_type);
      first_.prepare(e_.gate, slot, x, call.x_type, gate_input_[i]);
      if (up_input_.stride) first_.prepare(e_.up, slot, x, call.x_type, up_input_[i]);
    }
  }

  void prepare_hidden(const SortedPairs& pairs, Worker worker) const {
    const Index count = pairs.slot_of_row.size();
    for (Index row = worker.first(count); row < worker.last(count); ++row) {
      second_.prepare(e_.down, pairs.slot_of_row[row], hidden_[row], Scalar::f32, down_input_[row]);
    }
  }

  // Where the task after this one starts.
  static std::uintptr_t following(const Matrix& m, const SortedPairs& pairs, const Task& task) {
    const Index panel = task.first_panel + task.panels;
    if (panel < m.panels()) return m.address(pairs.blocks[task.block].slot, panel);
    return m.address(pairs.blocks[least(task.block + 1, pairs.blocks.size() - 1)].slot, 0);
  }

  void gate_and_up(const SortedPairs& pairs, const Task& task) const {
    const RowBlock& block = pairs.blocks[task.block];
    const bool is_gated = e_.activation.is_gated();
    const char* rows[kTaskRows];
    alignas(kLine) float gate[kTaskRows * kTaskColumns], up[kTaskRows * kTaskColumns];
    const auto project = [&](const Matrix& m, float* out, std::uintptr_t next) {
      first_.multiply({&m, block.slot, task.first_panel, task.panels, rows, block.rows, out,
                       kTaskColumns, next});
    };
    for (int i = 0; i < block.rows; ++i) {
      rows[i] =
          gate_input_[inputs_per_row_ ? block.first + i : pairs.token_of_row[block.first + i]];
    }
    const std::uintptr_t next = following(e_.gate, pairs, task);
    project(e_.gate, gate, is_gated ? e_.up.address(block.slot, task.first_panel) : next);
    for (int i = 0; up_input_.stride && i < block.rows; ++i) rows[i] = up_input_[block.first + i];
    if (is_gated) project(e_.up, up, next);
    e_.kernels->activate(
        e_.activation, gate, is_gated ? up : gate, block.rows, task.panels * kPanel,
        hidden_.floats(block.first) + task.first_panel * kPanel, hidden_.stride / 4);
  }

  void down(const SortedPairs& pairs, const Task& task) const {
    const RowBlock& block = pairs.blocks[task.block];
    const Rows& input = down_input_.stride ? down_input_ : hidden_;
    const char* rows[kTaskRows];
    for (int i = 0; i < block.rows; ++i) rows[i] = input[block.first + i];
    second_.multiply({&e_.down, block.slot, task.first_panel, task.panels, rows, block.rows,
                      output_.floats(block.first) + task.first_panel * kPanel, output_.stride / 4,
                      following(e_.down, pairs, task)});
  }

  // In the order of a token's choices, so that it does not matter which slot holds which expert.
  void sum(const Call& call, const SortedPairs& pairs, Worker worker, const float** rows,
           float* weights) const {
    const Index size = e_.down.n, panels = e_.down.panels();
    const Index last = worker.last(call.tokens * panels);
    for (Index at = worker.first(call.tokens * panels), stop; at < last; at = stop) {
      const Index token = at / panels, column = at % panels * kPanel;
      stop = least(last, (token + 1) * panels);
      Index count = 0;
      for (Index pair = token * top_k_; pair < (token + 1) * top_k_; ++pair) {
        if (pairs.row_of_pair[pair] < 0) continue;
        rows[count] = output_.floats(pairs.row_of_pair[pair]) + column;
        weights[count++] = call.weights[pair];
      }
      e_.kernels->weighted_sum(rows, weights, count, least((stop - at) * kPanel, size - column),
                               call.y_type,
                               call.y + (token * size + column) * size_of(call.y_type));
    }
  }

  const Experts& e_;
  const Index top_k_;
  const Arithmetic first_, second_;  // of gate and up, and of down
  // Whether each expert reorders or scales the input, so that a token's pairs cannot share it.
  const bool inputs_per_row_;
  // A stride of 0 marks a stage that this layer does not need.
  Rows gate_input_, up_input_, hidden_, down_input_, output_;
};

}  // namespace

void run(const Experts& experts, const Call& call) {
  if (call.tokens == 0) return;
  Workspace& w = workspace;
  Chunk chunk(experts, call.top_k);
  const Index most = std::max<Index>(1, kScratchBytes / chunk.bytes_per_token());
  const Index step = ceil_div(call.tokens, ceil_div(call.tokens, most));
  chunk.place(w.scratch.reserve(step * chunk.bytes_per_token()), step);
  for (Index first = 0; first < call.tokens; first += step) {
    Call part = call;
    part.tokens = least(step, call.tokens - first);
    part.x += first * experts.gate.k * size_of(call.x_type);
    part.y += first * experts.down.n * size_of(call.y_type);
    part.ids += first * call.top_k, part.weights += first * call.top_k;
    chunk.run(part, w);
  }
}

Index scratch_bytes() { return workspace.scratch.size(); }

}  // namespace moe
