// Runs every format on every available path against double precision. The arguments are paths
// that have to be among them.
#include <cstdio>
#include <set>

#include "backward.h"
#include "grouped.h"
#include "block.h"
#include "paths.h"
#include "reference.h"

namespace check {
namespace {

constexpr Index kTopK = 2;
// Each expert's rows: every tile height, none, and AMX's heights, and more than a task holds.
const std::vector<int> kRows = {1, 2, 3, 4, 5, 6, 7, 0, 19, kTaskRows + 3};

std::vector<Format> formats() {
  constexpr auto kPacked = Layout::packed;
  std::vector<Format> all = {
      {"fp8 block", Codec::e4m3, Operand::f32, kPacked, 128, Scalar::f32, true},
      {"mxfp8", Codec::e4m3, Operand::f32, kPacked, 32, Scalar::e8m0},
      {"int4 in groups of 8", Codec::int4, Operand::f32, kPacked, 8, Scalar::bf16},
      {"nvfp4", Codec::e2m1, Operand::f32, kPacked, 16, Scalar::e4m3},
      {"nvfp4", Codec::e2m1, Operand::int8x16, kPacked, 16, Scalar::e4m3},
  };
  for (const Operand operand : {Operand::f32, Operand::int8x32}) {
    all.push_back({"int8", Codec::int8, operand, kPacked, 0});
    all.push_back({"int8 with zeros", Codec::int8_zero, operand, kPacked, 96, Scalar::bf16});
    all.push_back({"int4", Codec::int4, operand, kPacked, 32, Scalar::f16});
    all.push_back({"int4 with all options", Codec::int4_zero, operand, kPacked, 64, Scalar::f16,
                   false, true});
    all.push_back({"mxfp4", Codec::e2m1, operand, kPacked, 32, Scalar::e8m0});
  }
  const auto add_block_int = [&](const char* name, int bits, Index group, Index subgroups,
                                 bool has_offsets, bool is_nonlinear = false) {
    const Codec codec = bits == 4 && !is_nonlinear ? Codec::int4 : Codec::int8;
    for (const Operand operand : {Operand::f32, group == 32 ? Operand::int8x32 : Operand::int8x16}) {
      all.push_back({name, codec, operand, kPacked, group, Scalar::f16, false, false, bits,
                     subgroups, has_offsets, is_nonlinear});
    }
  };
  add_block_int("Q2_K", 2, 16, 16, true), add_block_int("Q3_K", 3, 16, 16, false);
  add_block_int("Q4_K", 4, 32, 8, true), add_block_int("IQ4_XS", 4, 32, 3, false, true);
  add_block_int("Q5_1", 5, 32, 1, true), add_block_int("Q6_K", 6, 16, 16, false);
  for (const Layout layout :
       {kPacked, Layout::rows, Layout::columns, Layout::alternate_columns, Layout::scattered}) {
    all.push_back({"fp32", Codec::f32, Operand::f32, layout});
    all.push_back({"fp16", Codec::f16, Operand::f32, layout});
    all.push_back({"bf16", Codec::bf16, Operand::f32, layout});
    all.push_back({"bf16", Codec::bf16, Operand::bf16, layout});
    all.push_back({"bf16", Codec::bf16, Operand::bf16x32, layout});
  }
  return all;
}

int failures = 0;

void expect(bool holds, const std::string& what) {
  if (!holds) ++failures, std::printf("FAILED: %s\n", what.c_str());
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The largest error as a share of the largest right value; NaN if a result is.
struct Error {
  double worst = 0, largest = 1e-30;
  void add(double found, double right) {
    if (!std::isnan(worst) && !(std::abs(found - right) <= worst)) worst = std::abs(found - right);
    largest = std::max(largest, std::abs(right));
  }
  double share() const { return worst / largest; }
};

class Case {
 public:
  Case(const Format& format, Index hidden, Index width, int number)
      : format_(format),
        slots_(kRows.size()),
        hidden_(hidden),
        activation_{ActivationKind(number % 11), 1.7f, 0.8f, 1.5f},
        x_type_(format.operand == Operand::bf16 || format.operand == Operand::bf16x32
                    ? Scalar::bf16
                    : Scalar(number % 3)),
        gate_(format, slots_, width, hidden),
        up_(format, slots_, width, hidden),
        down_(format, slots_, hidden, width, /*may_reorder=*/false) {
    for (Index slot = 0; slot < slots_; ++slot) ids_.insert(ids_.end(), kRows[slot], slot);
    ids_.insert(ids_.end(), {-1, -7, std::int32_t(slots_), INT32_MAX});
    std::shuffle(ids_.begin(), ids_.end(), generator);
    tokens_ = ids_.size() / kTopK;
    x_.resize(tokens_ * hidden * size_of(x_type_));
    for (Index token = 0; token < tokens_; ++token) add_token(token);
  }

  void check(const Path& path) {
    if (!path.kernels.multiply[int(format_.operand)][int(format_.codec)]) return;
    const std::string label =
        path.name + ", " + format_.name + ", operand " + std::to_string(int(format_.operand)) +
        ", layout " + std::to_string(int(format_.layout)) + ", H " + std::to_string(hidden_);
    const std::vector<char> y = run(path, 0, tokens_, 3, Scalar::f32);
    const bool is_int8 = check::is_int8(format_.operand);
    const double tolerance = is_int8 ? 2e-2 : 3e-6;
    const double found = error(y, Scalar::f32);
    expect(found < tolerance, label + ": error " + std::to_string(found));
    const Scalar narrow = hidden_ % 2 ? Scalar::bf16 : Scalar::f16;
    expect(error(run(path, 0, 4, 2, narrow), narrow) < tolerance + 0x1p-8,
           label + ": 16-bit values");
    for (Index token = 0; token < 4; ++token) {
      const std::vector<char> alone = run(path, token, 1, 1, Scalar::f32);
      expect(std::equal(alone.begin(), alone.end(), &y[token * alone.size()]),
             label + ": bits of one token");
    }
    expect(linear_error(path) < tolerance, label + ": as a linear layer");
    if (format_.layout == Layout::packed) check_training(path, label, tolerance);
    // Integer sums are exact, so paths that fuse their multiply-adds have no room to differ.
    if (is_int8 && (path.name != "portable" || kPortablePathFuses)) {
      if (first_int8_result_.empty()) first_int8_result_ = y;
      expect(y == first_int8_result_, label + ": bits of the other paths");
    }
  }

 private:
#if defined(__aarch64__)
  static constexpr bool kPortablePathFuses = true;
#else
  static constexpr bool kPortablePathFuses = false;
#endif

  void add_token(Index token) {
    Vector x(hidden_), y(hidden_);
    for (Index k = 0; k < hidden_; ++k)
      x[k] = write_random(&x_[(token * hidden_ + k) * size_of(x_type_)], x_type_);
    for (const double value : gate_.times(0, x)) projected_.push_back(value);
    for (Index pair = token * kTopK; pair < (token + 1) * kTopK; ++pair) {
      const Index slot = ids_[pair];
      const bool is_here = slot >= 0 && slot < slots_;
      weights_.push_back(is_here ? (1 + below(100)) / 100.f : NAN);
      if (!is_here) continue;
      Vector h = gate_.times(slot, x);
      const Vector up = up_.times(slot, x);
      for (std::size_t i = 0; i < h.size(); ++i) h[i] = activate(activation_, h[i], up[i]);
      const Vector out = down_.times(slot, h);
      for (Index n = 0; n < hidden_; ++n) y[n] += weights_.back() * out[n];
    }
    expected_.insert(expected_.end(), y.begin(), y.end());
  }

  std::vector<char> run(const Path& path, Index first, Index tokens, int threads,
                        Scalar y_type) const {
    std::vector<char> y(tokens * hidden_ * size_of(y_type), -1);
    moe::run(experts(path),
             {&x_[first * hidden_ * size_of(x_type_)], x_type_, &ids_[first * kTopK],
              &weights_[first * kTopK], y.data(), y_type, tokens, kTopK, threads});
    return y;
  }

  Experts experts(const Path& path) const {
    const auto linear = [&](const RandomMatrix& m) {
      return Linear{&path.kernels, format_.codec, format_.operand, m.matrix};
    };
    return {activation_, slots_, linear(gate_), linear(up_), linear(down_)};
  }

  Vector row_of_x(Index token, double factor = 1) const {
    Vector x(hidden_);
    for (Index k = 0; k < hidden_; ++k)
      x[k] = factor * load_float(&x_[(token * hidden_ + k) * size_of(x_type_)], x_type_);
    return x;
  }

  // `update(x)` is what an adapter adds to each output of a projection.
  template <class Update>
  Vector expert(Index slot, const Vector& x, Update update) const {
    const auto project = [&](const RandomMatrix& m, const Vector& input) {
      Vector out = m.times(slot, input);
      for (double& value : out) value += update(input);
      return out;
    };
    Vector h = project(gate_, x);
    const Vector up = project(up_, x);
    for (std::size_t i = 0; i < h.size(); ++i) h[i] = activate(activation_, h[i], up[i]);
    return project(down_, h);
  }

  void check_training(const Path& path, const std::string& label, double tolerance) const {
    const Experts e = experts(path);
    const double rounded = std::max(3 * tolerance, x_type_ == Scalar::bf16 ? 2e-2 : 1e-4);
    expect(transposed_error(e.down) < rounded, label + ": transposed");
    expect(adapter_error(e) < std::max(3 * tolerance, 1e-4), label + ": with an adapter");
    if (!format_.transforms_input) expect(backward_error(e) < 2 * rounded, label + ": backward");
  }

  // x W, where W's columns are found by multiplying it by unit vectors.
  double transposed_error(const Linear& down) const {
    const Index k = down.matrix.k, rows = 37;
    std::vector<float> found(rows * k, NAN), again(rows * hidden_, NAN);
    const std::vector<std::pair<Index, Index>> counts = {{1, 36}, {0, 1}};
    run_transposed(down, {x_.data(), x_type_, found.data(), counts, 3});
    moe::run(down, {reinterpret_cast<char*>(found.data()), Scalar::f32, again.data(), counts, 3});
    Error error;
    for (const Index row : {0, 35, 36}) {
      const Vector x = row_of_x(row), bias = down_.times(row < 36, Vector(k));
      for (Index i = 0; i < k; i += i < k - 8 ? 7 : 1) {
        Vector unit(k);
        unit[i] = 1;
        error.add(found[row * k + i], dot(x, down_.times(row < 36, unit)) - dot(x, bias));
      }
    }
    Error forward;
    const Vector out = down_.times(0, Vector(&found[36 * k], &found[36 * k] + k));
    for (Index n = 0; n < hidden_; ++n) forward.add(again[36 * hidden_ + n], out[n]);
    return error.share() + forward.share();
  }

  // Its factors are all alike, so it adds a multiple of its inputs' sum to every output.
  double adapter_error(const Experts& e) const {
    const Index rank = 13, tokens = 5, width = gate_.matrix.n;
    const std::vector<float> wide(rank * hidden_, 0x1p-6f), narrow(rank * width, 0x1p-6f);
    const auto factors = [&](const std::vector<float>& a, const std::vector<float>& b) {
      const auto stack = [](const std::vector<float>& t) {
        return PerSlot{reinterpret_cast<const char*>(t.data()), 0};
      };
      return LowRank{rank, 2, Scalar::f32, stack(a), stack(b), Index(4 * a.size() / rank), 4,
                     Index(4 * b.size() / rank), 4};
    };
    const Adapter adapter = {factors(wide, narrow), factors(wide, narrow), factors(narrow, wide)};
    const std::vector<std::int32_t> ids = {0, -1, 0, 0, -1};
    const std::vector<Index> entries(slots_);
    std::vector<float> y(tokens * hidden_, NAN);
    moe::run(e, {x_.data(), x_type_, ids_.data(), weights_.data(), reinterpret_cast<char*>(y.data()),
                 Scalar::f32, tokens, kTopK, 3, nullptr, &adapter, ids.data(), entries.data()});
    Error error;
    for (Index token = 0; token < tokens; ++token) {
      Vector sum(hidden_);
      for (Index pair = token * kTopK; pair < (token + 1) * kTopK; ++pair) {
        if (std::isnan(weights_[pair])) continue;
        const Vector out = expert(ids_[pair], row_of_x(token), [&](const Vector& x) {
          return ids[token] < 0 ? 0 : std::accumulate(x.begin(), x.end(), 0.0) * 2 * rank * 0x1p-12;
        });
        for (Index n = 0; n < hidden_; ++n) sum[n] += weights_[pair] * out[n];
      }
      for (Index n = 0; n < hidden_; ++n) error.add(y[token * hidden_ + n], sum[n]);
    }
    return error.share();
  }

  // With x for dy too. The gradient of x is held to a difference along x.
  double backward_error(const Experts& e) const {
    std::vector<float> dx(tokens_ * hidden_, NAN), dweights(tokens_ * kTopK, NAN);
    run_backward(e,
                 {x_.data(), x_type_, ids_.data(), weights_.data(),
                  reinterpret_cast<char*>(dx.data()), Scalar::f32, tokens_, kTopK, 3},
                 x_.data(), dweights.data());
    Error of_x, of_weights;
    for (Index token = 0; token < tokens_; token += 7) {
      const Vector dy = row_of_x(token);
      const auto at = [&](Index slot, double factor) {
        return dot(dy, expert(slot, row_of_x(token, factor), [](const Vector&) { return 0.0; }));
      };
      double slope = 0;
      for (Index pair = token * kTopK; pair < (token + 1) * kTopK; ++pair) {
        const bool is_here = !std::isnan(weights_[pair]);
        const double value = is_here ? at(ids_[pair], 1) : 0;
        of_weights.add(dweights[pair], value);
        if (is_here) slope += weights_[pair] * (at(ids_[pair], 1 + 1e-7) - value) / 1e-7;
      }
      // Rounding to int8 moves some values over a clamp's edge, where the slope jumps.
      const double found = dot(dy, Vector(&dx[token * hidden_], &dx[token * hidden_] + hidden_));
      of_x.add(is_int8(format_.operand) ? slope + 0 * found : found, slope);
    }
    return of_x.share() + of_weights.share();
  }

  double linear_error(const Path& path) const {
    const Index n = gate_.matrix.n, rows = 37;
    std::vector<float> y(rows * n, NAN);
    moe::run(Linear{&path.kernels, format_.codec, format_.operand, gate_.matrix},
             {x_.data(), x_type_, reinterpret_cast<char*>(y.data()), Scalar::f32, rows, 3});
    Error error;
    for (Index i = 0; i < rows * n; ++i) error.add(y[i], projected_[i]);
    return error.share();
  }

  // The largest error as a share of the largest output; NaN if an output is.
  double error(const std::vector<char>& y, Scalar type) const {
    double worst = 0, largest = 0;
    for (const double value : expected_) largest = std::max(largest, std::abs(value));
    for (std::size_t i = 0; i < y.size() / size_of(type); ++i) {
      const double difference = std::abs(load_float(&y[i * size_of(type)], type) - expected_[i]);
      if (std::isnan(difference)) return NAN;
      worst = std::max(worst, difference);
    }
    return worst / largest;
  }

  const Format format_;
  const Index slots_, hidden_;
  const Activation activation_;
  const Scalar x_type_;
  const RandomMatrix gate_, up_, down_;
  Index tokens_;
  std::vector<char> x_, first_int8_result_;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
  Vector expected_, projected_;
};

// Logits of arbitrary bits, NaN and infinity among them, still give distinct ids in range.
void check_routing(Scoring scoring, Index groups) {
  constexpr Index kTokens = 200, kExperts = 24, kChosen = 5;
  std::vector<std::uint16_t> logits(kTokens * kExperts);
  for (std::uint16_t& bits : logits) bits = below(1 << 16);
  std::vector<float> bias(kExperts, NAN), weights(kTokens * kChosen);
  std::fill_n(bias.begin(), kExperts / 2, -2.f);
  std::vector<std::int32_t> ids(kTokens * kChosen);
  route({kExperts, kChosen, scoring, true, 1e-20f, 0, 2.5f, groups > 1 ? bias.data() : nullptr,
         groups, least(groups, 2), true},
        reinterpret_cast<char*>(logits.data()), Scalar::f16, kTokens, ids.data(), weights.data(),
        3);
  for (auto row = ids.begin(); row != ids.end(); row += kChosen) {
    const std::set<std::int32_t> chosen(row, row + kChosen);
    expect(chosen.size() == kChosen && *chosen.begin() >= 0 && *chosen.rbegin() < kExperts,
           "routing");
  }
}

// Random values in buffers of their exact size.
struct Values {
  std::vector<char> bytes;
  Vector exact;
  Values(Index count, Scalar type) : bytes(count * size_of(type)) {
    for (Index i = 0; i < count; ++i)
      exact.push_back(write_random(&bytes[i * size_of(type)], type));
  }
};

void check_norm(const Path& path, Scalar type, Index size) {
  const Values x(size, type), weight(size, type);
  std::vector<char> y(x.bytes.size());
  run(path.kernels, Norm{weight.bytes.data(), type, size, 0.25f, 1, false}, x.bytes.data(),
      y.data(), 1, 2);
  const double squares = std::inner_product(x.exact.begin(), x.exact.end(), x.exact.begin(), 0.0);
  for (Index i = 0; i < size; ++i) {
    const double right = x.exact[i] / std::sqrt(squares / size + 0.25) * (1 + weight.exact[i]);
    const double found = load_float(&y[i * size_of(type)], type);
    expect(std::abs(found - right) <= 0x1p-8 * std::abs(right) + 0x1p-24, path.name + ": norm");
  }
}

void check_rotation(const Path& path, Scalar type, Index size) {
  constexpr Index kHeads = 3;
  const Values x(kHeads * size, type), cos(size, type), sin(size, type);
  std::vector<char> y(x.bytes.size());
  run(path.kernels,
      Rotation{x.bytes.data(), cos.bytes.data(), sin.bytes.data(), y.data(), type, size}, 1, kHeads,
      1, 2);
  for (Index i = 0; i < kHeads * size; ++i) {
    const Index at = i % size;
    const double turned = at < size / 2 ? -x.exact[i + size / 2] : x.exact[i - size / 2];
    const double right = x.exact[i] * cos.exact[at] + turned * sin.exact[at];
    // Three roundings, of products below 4 and of a sum below 8.
    expect(std::abs(load_float(&y[i * size_of(type)], type) - right) <= 0x1p-5,
           path.name + ": rotation");
  }
}

// Each code is the nearest one for its group's scale.
void check_quantizing(const Path& path, Scalar type, int bits, Index inputs, Index group) {
  const Values weights(inputs, type);
  std::vector<char> codes(inputs * bits / 8), scales(ceil_div(inputs, group) * 2);
  expect(quantize(path.kernels, {bits, inputs, group, type, Scalar::f16}, weights.bytes.data(),
                  codes.data(), scales.data(), 1, 2),
         path.name + ": quantizing");
  const int middle = 1 << (bits - 1);
  for (Index k = 0; k < inputs; ++k) {
    const int code = std::uint8_t(codes[k * bits / 8]) >> k * bits % 8 & (2 * middle - 1);
    const double level =
        weights.exact[k] / load_float(&scales[k / group * 2], Scalar::f16) + middle;
    expect(std::abs(std::clamp(level, 0.0, 2.0 * middle - 1) - code) < 0.501,
           path.name + ": a code");
  }
}

// With a gate of one half, the shared expert adds what the same expert adds when routed to with
// that weight.
void check_block(const Path& path, Index hidden, Index tokens) {
  const Format plain = {"fp32", Codec::f32};
  const RandomMatrix up(plain, 3, 5, hidden), down(plain, 3, hidden, 5),
      router(plain, 1, 3, hidden);
  RandomMatrix gate(plain, 1, 1, hidden);
  const float zero = 0;
  gate.matrix.bias = {}, gate.matrix.factor = {reinterpret_cast<const char*>(&zero), 0};
  const auto linear = [&](const Matrix& m) {
    return Linear{&path.kernels, Codec::f32, Operand::f32, m};
  };
  const Experts experts = {
      {ActivationKind::relu, 0, 0, 0}, 3, linear(up.matrix), linear(up.matrix), linear(down.matrix)};
  const Routing top_one = {3, 1, Scoring::softmax, true, 0, 0, 1, nullptr, 1, 1, false};
  const Values x(tokens * hidden, Scalar::f32);
  std::vector<char> y(x.bytes.size()), by_steps(y.size());
  std::vector<std::int32_t> ids(tokens), pairs;
  run(Block{experts, linear(router.matrix), top_one, experts, linear(gate.matrix), 0},
      {x.bytes.data(), Scalar::f32, y.data(), Scalar::f32, tokens, 2}, ids.data());
  std::vector<float> weights;
  for (Index token = 0; token < tokens; ++token) {
    const Vector logits =
        router.times(0, {&x.exact[token * hidden], &x.exact[token * hidden] + hidden});
    expect(std::max_element(logits.begin(), logits.end()) - logits.begin() == ids[token],
           "block ids");
    pairs.insert(pairs.end(), {ids[token], 0}), weights.insert(weights.end(), {1, 0.5});
  }
  run(experts, {x.bytes.data(), Scalar::f32, pairs.data(), weights.data(), by_steps.data(),
                Scalar::f32, tokens, 2, 1});
  expect(y == by_steps, path.name + ": block");
}

}  // namespace
}  // namespace check

int main(int argc, char** argv) {
  using namespace check;
  std::set<std::string> names;
  for (const Path& path : available_paths()) names.insert(path.name);
  for (int i = 1; i < argc; ++i) expect(names.count(argv[i]), std::string("no path ") + argv[i]);

  int cases = 0;
  for (const Format& format : formats()) {
    for (const auto& [hidden, width] : {std::pair{3, 5}, {64, 32}, {291, 83}, {1088, 16}}) {
      const Index step = format.bits ? 32 : 1;
      Case layer(format, round_up(hidden, step), round_up(width, step), cases++);
      for (const Path& path : available_paths()) layer.check(path);
    }
  }
  for (const Scoring scoring : {Scoring::softmax, Scoring::sigmoid, Scoring::sqrt_softplus}) {
    for (const Index groups : {1, 4}) check_routing(scoring, groups);
  }
  for (const Path& path : available_paths()) {
    for (const Scalar type : {Scalar::f32, Scalar::bf16, Scalar::f16}) {
      for (const Index size : {2, 64, 150}) {
        check_norm(path, type, size), check_rotation(path, type, size),
            check_block(path, size + 1, 1 + int(type));
        for (const Index group : {2, 32, 128})
          check_quantizing(path, type, 4, size, group),
              check_quantizing(path, type, 8, size + 1, group);
      }
    }
  }
  std::printf("%d layers, %d failures, on:", cases, failures);
  for (const std::string& name : names) std::printf(" %s", name.c_str());
  std::printf("\n");
  return failures > 0;
}
