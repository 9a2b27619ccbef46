// Runs every format on every available path against double precision. The arguments are paths
// that have to be among them.
#include <cstdio>
#include <set>

#include "layer.h"
#include "paths.h"
#include "reference.h"
#include "route.h"

namespace check {
namespace {

constexpr Index kTopK = 2;
// Each expert's rows: every tile height, none, and more than a task holds.
const std::vector<int> kRows = {1, 2, 3, 4, 5, 6, 7, 0, kTaskRows + 2};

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
  for (const Layout layout :
       {kPacked, Layout::rows, Layout::columns, Layout::alternate_columns, Layout::scattered}) {
    all.push_back({"fp32", Codec::f32, Operand::f32, layout});
    all.push_back({"fp16", Codec::f16, Operand::f32, layout});
    all.push_back({"bf16", Codec::bf16, Operand::f32, layout});
    all.push_back({"bf16", Codec::bf16, Operand::bf16, layout});
  }
  return all;
}

int failures = 0;

void expect(bool holds, const std::string& what) {
  if (!holds) ++failures, std::printf("FAILED: %s\n", what.c_str());
}

class Case {
 public:
  Case(const Format& format, Index hidden, Index width, int number)
      : format_(format),
        slots_(kRows.size()),
        hidden_(hidden),
        activation_{ActivationKind(number % 11), 1.7f, 0.8f, 1.5f},
        x_type_(format.operand == Operand::bf16 ? Scalar::bf16 : Scalar(number % 3)),
        gate_(format, slots_, width, hidden),
        up_(format, slots_, width, hidden),
        down_(format, slots_, hidden, width) {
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
    const bool is_int8 = inputs_per_block(format_.operand) > 1;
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
    moe::run({&path.kernels, format_.codec, format_.operand, activation_, slots_, gate_.matrix,
              up_.matrix, down_.matrix},
             {&x_[first * hidden_ * size_of(x_type_)], x_type_, &ids_[first * kTopK],
              &weights_[first * kTopK], y.data(), y_type, tokens, kTopK, threads});
    return y;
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
  Vector expected_;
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
      Case layer(format, hidden, width, cases++);
      for (const Path& path : available_paths()) layer.check(path);
    }
  }
  for (const Scoring scoring : {Scoring::softmax, Scoring::sigmoid, Scoring::sqrt_softplus}) {
    for (const Index groups : {1, 4}) check_routing(scoring, groups);
  }
  std::printf("%d layers, %d failures, on:", cases, failures);
  for (const std::string& name : names) std::printf(" %s", name.c_str());
  std::printf("\n");
  return failures > 0;
}
