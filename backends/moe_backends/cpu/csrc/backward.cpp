#include "backward.h"

#include "threads.h"
#include "transposed.h"

namespace moe {
namespace {

// A run of tokens small enough for the scratch memory. A task is some columns of one expert.
class BackwardChunk {
 public:
  BackwardChunk(const Experts& experts, const Call& call)
      : e_(experts),
        gate_(e_.gate.matrix),
        up_(e_.up.matrix),
        down_(e_.down.matrix),
        top_k_(call.top_k),
        is_gated_(e_.activation.is_gated()),
        first_(*e_.gate.kernels, e_.gate.codec, e_.gate.operand),
        for_up_(*e_.up.kernels, e_.up.codec, e_.up.operand),
        half_(round_up(gate_.n, 32)),
        back_down_(*e_.gate.kernels, call.x_type, down_.n),
        back_first_(*e_.gate.kernels, call.x_type, is_gated_ ? 2 * half_ : half_),
        per_row_(first_.uses_amx || for_up_.uses_amx || back_down_.with.uses_amx) {
    x_.stride = first_.input_stride(gate_), dy_.stride = back_down_.input_stride();
    if (is_gated_ && (first_.operand != for_up_.operand || gate_.depth != up_.depth))
      up_x_.stride = for_up_.input_stride(up_);
    dfirst_.stride = back_first_.input_stride();
    dx_.stride = row_stride(down_.panels() * kLine);
    slopes_.stride = row_stride(4 * ceil_div(gate_.n, kTaskColumns));
    staged_.stride = std::max(back_down_.bytes(), back_first_.bytes());
  }

  Index bytes_per_thread() const { return staged_.stride; }
  Index bytes_per_token() const {
    return (x_.stride + up_x_.stride + dy_.stride) * (per_row_ ? top_k_ : 1) +
           (dfirst_.stride + dx_.stride + slopes_.stride) * top_k_;
  }

  void place(char* scratch, Index tokens) {
    for (Rows* rows : {&x_, &up_x_, &dy_})
      rows->data = scratch, scratch += rows->stride * tokens * (per_row_ ? top_k_ : 1);
    for (Rows* rows : {&dfirst_, &dx_, &slopes_})
      rows->data = scratch, scratch += rows->stride * tokens * top_k_;
    staged_.data = scratch;
  }

  void run(const Call& call, const char* dy, float* dweights, Workspace& w) const {
    SortedPairs& pairs = w.pairs;
    pairs.sort(call.ids, call.tokens, top_k_, e_.slots, kWholeExperts);
    w.first_product.divide(pairs.blocks, gate_.panels(), call.threads, kTaskPanels);
    w.second_product.divide(pairs.blocks, down_.panels(), call.threads, kTaskPanels);
    w.row_weights.resize(pairs.token_of_row.size());
    for (Index pair = 0; pair < call.tokens * top_k_; ++pair) {
      if (pairs.row_of_pair[pair] >= 0) w.row_weights[pairs.row_of_pair[pair]] = call.weights[pair];
    }
    const Index list_size = top_k_ + kPanel;
    w.summed_rows.resize(call.threads * list_size), w.summed_weights.assign(top_k_, 1);

    in_parallel(call.threads, [&](Worker worker) {
      char* const staged = staged_[worker.index];
      prepare_inputs(call, dy, pairs, worker);
      worker.wait_for_all();
      w.first_product.work(worker.index, [&](const Task& t) { through_down(w, t, staged); });
      std::memset(staged, 0, staged_.stride);  // for the lines between gate's and up's
      worker.wait_for_all();
      w.second_product.work(worker.index, [&](const Task& t) { through_first(pairs, t, staged); });
      worker.wait_for_all();
      for (Index token = worker.first(call.tokens); token < worker.last(call.tokens); ++token)
        sum(call, dy, dweights, w, token, &w.summed_rows[worker.index * list_size]);
    });
  }

 private:
  void prepare_inputs(const Call& call, const char* dy, const SortedPairs& pairs,
                      Worker worker) const {
    const Index count = per_row_ ? pairs.token_of_row.size() : call.tokens;
    const Scalar type = call.x_type;
    for (Index i = worker.first(count); i < worker.last(count); ++i) {
      const Index at = (per_row_ ? pairs.token_of_row[i] : i) * gate_.k * size_of(type);
      first_.prepare({&gate_, 0, 0, gate_.depth, call.x + at, type, x_[i]});
      if (up_x_.stride) for_up_.prepare({&up_, 0, 0, up_.depth, call.x + at, type, up_x_[i]});
      const Matrix& shape = back_down_.shape;
      back_down_.with.prepare({&shape, 0, 0, shape.depth, dy + at, type, dy_[i]});
    }
  }

  // From dy to the gradients of gate and up, which become the next product's operands.
  void through_down(const Workspace& w, const Task& task, char* staged) const {
    const RowBlock& expert = w.pairs.blocks[task.block];
    const Index column = task.first_panel * kPanel, columns = task.panels * kPanel;
    const Index real = least(columns, gate_.n - column);
    const int most = least(least(first_.task_rows(), for_up_.task_rows()), back_down_.with.task_rows());
    back_down_.stage(e_.down, expert.slot, column, 0, staged);
    alignas(kLine) TaskOutput gate, up, dhidden;
    Matrix half;
    half.k = gate_.n, half.depth = half_;
    in_blocks(expert.first, expert.rows, most, [&](Index first, int count) {
      const char* rows[kAmxTaskRows];
      const auto rows_of = [&](const Rows& inputs) {
        for (int i = 0; i < count; ++i)
          rows[i] = inputs[per_row_ ? first + i : w.pairs.token_of_row[first + i]];
        return rows;
      };
      const auto project = [&](const Arithmetic& with, const Matrix& m, const Rows& x, float* out) {
        with.multiply({&m, expert.slot, task.first_panel, task.panels, rows_of(x), count, out,
                       kTaskColumns, following(m, w.pairs.blocks, task)});
      };
      project(first_, gate_, x_, gate);
      if (is_gated_) project(for_up_, up_, up_x_.stride ? up_x_ : x_, up);
      back_down_.multiply(staged, task.panels, rows_of(dy_), count, dhidden, kTaskColumns);
      for (int i = 0, at = 0; i < count; ++i, at += kTaskColumns) {
        std::fill(dhidden + at + real, dhidden + at + columns, 0.f);
        slopes_.floats(first + i)[column / kTaskColumns] = e_.gate.kernels->activate_back(
            e_.activation, {gate + at, (is_gated_ ? up : gate) + at, dhidden + at,
                            w.row_weights[first + i], back_first_.type, int(columns)});
      }
      for (int part = 0; part <= is_gated_; ++part) {
        back_first_.with.prepare(
            {&half, 0, column, column + kTaskColumns, reinterpret_cast<char*>(part ? up : gate),
             Scalar::f32, dfirst_[first] + part * operand_bytes(back_first_.with.operand, half_),
             count, 4 * kTaskColumns, dfirst_.stride});
      }
    });
  }

  // Gate and up as one matrix, so that their shares of dx are added as they are computed.
  void through_first(const SortedPairs& pairs, const Task& task, char* staged) const {
    const RowBlock& expert = pairs.blocks[task.block];
    const Index column = task.first_panel * kPanel;
    back_first_.stage(e_.gate, expert.slot, column, 0, staged);
    if (is_gated_) back_first_.stage(e_.up, expert.slot, column, half_, staged);
    in_blocks(expert.first, expert.rows, back_first_.with.task_rows(), [&](Index first, int count) {
      const char* rows[kAmxTaskRows];
      for (int i = 0; i < count; ++i) rows[i] = dfirst_[first + i];
      back_first_.multiply(staged, task.panels, rows, count, dx_.floats(first) + column,
                           dx_.stride / 4);
    });
  }

  void sum(const Call& call, const char* dy, float* dweights, const Workspace& w, Index token,
           const float** rows) const {
    const Index size = down_.n, step = size_of(call.x_type);
    Index count = 0;
    for (Index pair = token * top_k_; pair < (token + 1) * top_k_; ++pair) {
      const Index row = w.pairs.row_of_pair[pair];
      float& slope = dweights[pair] = 0;
      if (row < 0) continue;
      rows[count++] = dx_.floats(row);
      for (Index i = 0; i * kTaskColumns < gate_.n; ++i) slope += slopes_.floats(row)[i];
      for (Index n = 0; down_.bias && n < size; ++n) {
        const char* bias = down_.bias[w.pairs.slot_of_row[row]] + n * down_.bias_step;
        slope += load_float(bias, down_.bias_type) *
                 load_float(dy + (token * size + n) * step, call.x_type);
      }
    }
    e_.gate.kernels->weighted_sum(rows, w.summed_weights.data(), count, size, Scalar::f32,
                                  call.y + 4 * token * size);
  }

  const Experts& e_;
  const Matrix &gate_, &up_, &down_;
  const Index top_k_;
  const bool is_gated_;
  const Arithmetic first_, for_up_;
  const Index half_;  // where up's outputs start, after gate's
  const Transposed back_down_, back_first_;
  const bool per_row_;  // AMX needs its rows evenly spaced, so tokens cannot share them
  Rows x_, up_x_, dy_, dfirst_, dx_;
  Rows slopes_;  // each task's part of a routing weight's gradient
  Rows staged_;  // for each thread
};

}  // namespace

void run_backward(const Experts& experts, const Call& call, const char* dy, float* dweights) {
  if (call.tokens == 0) return;
  Workspace& w = workspace;
  BackwardChunk chunk(experts, call);
  const Index step = tokens_per_run(call.tokens, chunk.bytes_per_token());
  const Index bytes = step * chunk.bytes_per_token() + call.threads * chunk.bytes_per_thread();
  chunk.place(w.scratch.reserve(bytes), step);
  const Index size = experts.gate.matrix.k, row_bytes = size * size_of(call.x_type);
  for (Index first = 0; first < call.tokens; first += step) {
    Call part = call;
    part.tokens = least(step, call.tokens - first);
    part.x += first * row_bytes, part.y += 4 * first * size;
    part.ids += first * call.top_k, part.weights += first * call.top_k;
    chunk.run(part, dy + first * row_bytes, dweights + first * call.top_k, w);
  }
}

}  // namespace moe
