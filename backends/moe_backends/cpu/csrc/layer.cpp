#include "layer.h"

#include "threads.h"
#include "workspace.h"

namespace moe {
namespace {

// A run of tokens small enough for the scratch memory.
class Chunk {
 public:
  Chunk(const Experts& experts, const Call& call)
      : e_(experts),
        gate_(e_.gate.matrix),
        up_(e_.up.matrix),
        down_(e_.down.matrix),
        top_k_(call.top_k),
        first_(*e_.gate.kernels, e_.gate.codec, e_.gate.operand),
        for_up_(*e_.up.kernels, e_.up.codec, e_.up.operand),
        second_(*e_.down.kernels, e_.down.codec, for_fp32(e_.down.operand)),
        inputs_per_row_(gate_.transforms_input() || up_.transforms_input() ||
                        first_.operand != for_up_.operand || gate_.depth != up_.depth ||
                        first_.uses_amx != for_up_.uses_amx) {
    gate_input_.stride = first_.input_stride(gate_);
    if (inputs_per_row_ && e_.activation.is_gated()) up_input_.stride = for_up_.input_stride(up_);
    hidden_.stride = second_.input_stride(down_);
    output_.stride = row_stride(down_.panels() * kLine);
    if (call.adapters) update_.stride = row_stride(2 * gate_.panels() * kLine);
    if (first_.uses_amx && !inputs_per_row_)
      gathered_.stride = least(kAmxTaskRows, call.tokens * top_k_) * gate_input_.stride;
  }

  Index bytes_per_thread() const { return gathered_.stride; }
  Index bytes_per_token() const {
    const Index per_row = up_input_.stride + hidden_.stride + output_.stride + update_.stride;
    return gate_input_.stride * (inputs_per_row_ ? top_k_ : 1) + per_row * top_k_;
  }

  void place(char* scratch, Index tokens) {
    for (Rows* rows : {&gate_input_, &up_input_, &hidden_, &output_, &update_}) {
      rows->data = scratch;
      scratch += rows->stride * tokens * (rows != &gate_input_ || inputs_per_row_ ? top_k_ : 1);
    }
    gathered_.data = scratch;
  }

  void run(const Call& call, Workspace& w) const {
    w.pairs.sort(call.ids, call.tokens, top_k_, e_.slots, first_.task_rows());
    const int grain = ceil_div(inputs_per_block(second_.operand), kPanel);
    w.first_product.divide(w.pairs.blocks, gate_.panels(), call.threads, grain);
    w.second_product.divide(w.pairs.blocks, down_.panels(), call.threads);
    const Index list_size = top_k_ + 1 + kPanel;  // keeps the threads' lists on separate lines
    w.summed_rows.resize(call.threads * list_size),
        w.summed_weights.resize(call.threads * list_size);

    in_parallel(call.threads, [&](Worker worker) {
      prepare_inputs(call, w.pairs, worker);
      if (call.adapters) update_gate_and_up(call, w.pairs, worker);
      worker.wait_for_all();
      BlockInputs inputs;
      w.first_product.work(worker.index, [&](const Task& task) {
        if (task.block != inputs.block) find_inputs(w.pairs, task.block, worker, inputs);
        gate_and_up(w.pairs, task, inputs);
      });
      worker.wait_for_all();
      w.second_product.work(worker.index, [&](const Task& task) { down(w.pairs, task); });
      worker.wait_for_all();
      if (call.adapters) update_down(call, w.pairs, worker), worker.wait_for_all();
      const Index list = worker.index * list_size;
      sum(call, w.pairs, worker, &w.summed_rows[list], &w.summed_weights[list]);
    });
  }

 private:
  struct BlockInputs {
    Index block = -1;
    const char *gate[kAmxTaskRows], *up[kAmxTaskRows];
  };

  void prepare_inputs(const Call& call, const SortedPairs& pairs, Worker worker) const {
    const Index count = inputs_per_row_ ? pairs.token_of_row.size() : call.tokens;
    for (Index i = worker.first(count); i < worker.last(count); ++i) {
      const Index token = inputs_per_row_ ? pairs.token_of_row[i] : i;
      const Index slot = inputs_per_row_ ? pairs.slot_of_row[i] : 0;
      const char* x = call.x + token * gate_.k * size_of(call.x_type);
      first_.prepare({&gate_, slot, 0, gate_.depth, x, call.x_type, gate_input_[i]});
      if (up_input_.stride)
        for_up_.prepare({&up_, slot, 0, up_.depth, x, call.x_type, up_input_[i]});
    }
  }

  // Adds one projection's update to a row, while the next row's factors are fetched.
  void update(const Call& call, const SortedPairs& pairs, Index row, LowRank Adapter::*projection,
              const Matrix& m, const char* x, Scalar x_type, float* out) const {
    const Index next = least(row + 1, pairs.token_of_row.size() - 1);
    const Index id = call.adapter_ids[pairs.token_of_row[row]];
    const Index next_id = call.adapter_ids[pairs.token_of_row[next]];
    if (id < 0) return;
    e_.gate.kernels->add_low_rank(
        {&(call.adapters[id].*projection), call.factors_of_slot[pairs.slot_of_row[row]], x, x_type,
         out, m.k, m.n, &(call.adapters[next_id < 0 ? id : next_id].*projection),
         call.factors_of_slot[pairs.slot_of_row[next]]});
  }

  void update_gate_and_up(const Call& call, const SortedPairs& pairs, Worker worker) const {
    const Index rows = pairs.token_of_row.size();
    for (Index row = worker.first(rows); row < worker.last(rows); ++row) {
      const char* x = call.x + pairs.token_of_row[row] * gate_.k * size_of(call.x_type);
      float* const out = static_cast<float*>(std::memset(update_[row], 0, update_.stride));
      update(call, pairs, row, &Adapter::gate, gate_, x, call.x_type, out);
      update(call, pairs, row, &Adapter::up, up_, x, call.x_type, out + gate_.panels() * kPanel);
    }
  }

  void update_down(const Call& call, const SortedPairs& pairs, Worker worker) const {
    const Index rows = pairs.token_of_row.size();
    for (Index row = worker.first(rows); row < worker.last(rows); ++row)
      update(call, pairs, row, &Adapter::down, down_, update_[row], Scalar::f32, output_.floats(row));
  }

  void find_inputs(const SortedPairs& pairs, Index index, Worker worker, BlockInputs& found) const {
    const RowBlock& block = pairs.blocks[found.block = index];
    for (int i = 0; i < block.rows; ++i) {
      const Index row = block.first + i;
      char* input = gate_input_[inputs_per_row_ ? row : pairs.token_of_row[row]];
      if (gathered_.stride && block.rows > 1) {
        char* copy = gathered_[worker.index] + i * gate_input_.stride;
        input = static_cast<char*>(std::memcpy(copy, input, gate_input_.stride));
      }
      found.gate[i] = input, found.up[i] = up_input_.stride ? up_input_[row] : input;
    }
  }

  void gate_and_up(const SortedPairs& pairs, const Task& task, const BlockInputs& inputs) const {
    const RowBlock& block = pairs.blocks[task.block];
    const bool is_gated = e_.activation.is_gated();
    alignas(kLine) float gate[kAmxTaskRows * kTaskColumns], up[kAmxTaskRows * kTaskColumns];
    const auto project = [&](const Arithmetic& with, const Matrix& m, const char* const* rows,
                             float* out, std::uintptr_t next) {
      with.multiply({&m, block.slot, task.first_panel, task.panels, rows, block.rows, out,
                     kTaskColumns, next});
    };
    const std::uintptr_t next = following(gate_, pairs.blocks, task);
    project(first_, gate_, inputs.gate, gate,
            is_gated ? up_.address(block.slot, task.first_panel) : next);
    if (is_gated) project(for_up_, up_, inputs.up, up, next);
    const Index first = task.first_panel * kPanel, columns = task.panels * kPanel;
    const int updated = update_.stride ? block.rows : 0;
    for (int i = 0; i < updated; ++i) {
      const float* update = update_.floats(block.first + i) + first;
      for (int c = 0; c < columns; ++c) gate[i * kTaskColumns + c] += update[c];
      update += gate_.panels() * kPanel;
      for (int c = 0; is_gated && c < columns; ++c) up[i * kTaskColumns + c] += update[c];
    }
    e_.gate.kernels->activate(e_.activation, gate, is_gated ? up : gate, block.rows, columns);
    for (int i = 0; i < updated; ++i)
      std::memcpy(update_.floats(block.first + i) + first, gate + i * kTaskColumns, 4 * columns);
    second_.prepare({&down_, block.slot, first, first + columns, reinterpret_cast<char*>(gate),
                     Scalar::f32, hidden_[block.first], block.rows, 4 * kTaskColumns,
                     hidden_.stride});
  }

  void down(const SortedPairs& pairs, const Task& task) const {
    const RowBlock& block = pairs.blocks[task.block];
    const char* rows[kAmxTaskRows];
    for (int i = 0; i < block.rows; ++i) rows[i] = hidden_[block.first + i];
    second_.multiply({&down_, block.slot, task.first_panel, task.panels, rows, block.rows,
                      output_.floats(block.first) + task.first_panel * kPanel, output_.stride / 4,
                      following(down_, pairs.blocks, task)});
  }

  // In the order of a token's choices, so that it does not matter which slot holds which expert.
  void sum(const Call& call, const SortedPairs& pairs, Worker worker, const float** rows,
           float* weights) const {
    const Index size = down_.n, panels = down_.panels();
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
      if (call.addend) rows[count] = call.addend + token * size + column, weights[count++] = 1;
      e_.gate.kernels->weighted_sum(rows, weights, count, least((stop - at) * kPanel, size - column),
                               call.y_type,
                               call.y + (token * size + column) * size_of(call.y_type));
    }
  }

  const Experts& e_;
  const Matrix &gate_, &up_, &down_;
  const Index top_k_;
  const Arithmetic first_, for_up_, second_;  // of gate, of up and of down
  // Whether a token's products cannot share one input: an expert reorders or scales it, or gate and
  // up take it in different forms.
  const bool inputs_per_row_;
  // A stride of 0 marks a stage that this layer does not need.
  Rows gate_input_, up_input_, hidden_, output_;
  Rows update_;    // what adapters add to gate and to up; then the hidden rows in fp32
  Rows gathered_;  // for each thread, one block's inputs, evenly spaced for AMX
};

}  // namespace

void run(const Experts& experts, const Call& call) {
  if (call.tokens == 0) return;
  Workspace& w = workspace;
  Chunk chunk(experts, call);
  const Index step = tokens_per_run(call.tokens, chunk.bytes_per_token());
  const Index bytes = step * chunk.bytes_per_token() + call.threads * chunk.bytes_per_thread();
  chunk.place(w.scratch.reserve(bytes), step);
  for (Index first = 0; first < call.tokens; first += step) {
    Call part = call;
    part.tokens = least(step, call.tokens - first);
    part.x += first * experts.gate.matrix.k * size_of(call.x_type);
    part.y += first * experts.down.matrix.n * size_of(call.y_type);
    part.ids += first * call.top_k, part.weights += first * call.top_k;
    if (call.addend) part.addend += first * experts.down.matrix.n;
    if (call.adapters) part.adapter_ids += first;
    chunk.run(part, w);
  }
}

}  // namespace moe
