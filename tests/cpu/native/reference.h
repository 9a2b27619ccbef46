// Random matrices in each layout, with their values in double. Every buffer has its exact size,
// so that the address sanitizer sees a read past the end.
#pragma once

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <random>
#include <vector>

#include "kernels.h"

namespace check {

using namespace moe;
using Vector = std::vector<double>;

inline std::mt19937 generator;
inline unsigned below(unsigned limit) { return generator() % limit; }

// A value made from its fields, so that nothing here shares a conversion with the kernels.
inline double write_random(char* to, Scalar type, bool is_signed = true, int shift = 0) {
  constexpr int kMantissaBits[] = {23, 7, 10, 3, 0}, kBias[] = {127, 127, 15, 7, 127};
  const int width = kMantissaBits[int(type)], exponent = -int(below(4)) - shift;
  const std::uint32_t mantissa = below(1 << width), sign = is_signed && below(2);
  const std::uint32_t bits =
      sign << (8 * size_of(type) - 1) | (exponent + kBias[int(type)]) << width | mantissa;
  std::memcpy(to, &bits, size_of(type));
  return (sign ? -1 : 1) * std::ldexp(1 + std::ldexp(mantissa, -width), exponent);
}

enum class Layout { packed, rows, columns, alternate_columns, scattered };

struct Format {
  const char* name;
  Codec codec;
  Operand operand = Operand::f32;
  Layout layout = Layout::packed;
  Index group = -1;  // -1: no scales
  Scalar scale_type = Scalar::f32;
  bool shares_scales = false, transforms_input = false;
  // Of a BlockIntFormat:
  int bits = 0;
  Index subgroups = 1;
  bool has_offsets = false, is_nonlinear = false;
};

inline bool is_int8(Operand form) { return form == Operand::int8x32 || form == Operand::int8x16; }

class RandomMatrix {
 public:
  Matrix matrix;

  RandomMatrix(const Format& format, Index slots, Index n, Index k, bool may_reorder = true)
      : format_(format), slots_(slots) {
    Matrix& m = matrix;
    m.n = n, m.k = k;
    m.depth = round_up(k, is_int8(format.operand) ? inputs_per_block(format.operand)
                                                  : inputs_per_line(format.codec));
    place_codes();
    if (format.bits) {
      place_block_int();
    } else if (format.group >= 0) {
      m.group = format.group, m.scale_type = format.scale_type;
      m.scale_width = format.shares_scales ? 1 : kPanel;
      m.scales =
          random_values(m.panels() * m.groups() * m.scale_width, m.scale_type, false, scales_);
      zero_padding_scales();
    }
    if (format.codec == Codec::int8_zero || format.codec == Codec::int4_zero) {
      m.zeros = allocate(m.panels() * m.groups() * kPanel);
      for (char& zero : buffers_.back()) zero = below(format.codec == Codec::int8_zero ? 256 : 17);
    }
    m.bias_type = Scalar::f16, m.bias_step = 2;
    m.bias = random_values(n, m.bias_type, true, bias_);
    // Keeps the outputs near 1, whatever the size of the codes.
    const bool is_byte = format.codec == Codec::int8 || format.codec == Codec::int8_zero;
    factor_ = float((is_byte ? 0.02 : 0.5) / std::sqrt(k));
    m.factor = allocate(4);
    for (Index slot = 0; slot < slots; ++slot) store(writable(m.factor, slot), float(factor_));
    if (format.codec == Codec::bf16)  // unquantized weights have no factor, and AMX relies on that
      m.factor = {}, shift_ = -std::ilogb(factor_), factor_ = 1;
    if (format.bits) m.factor = {}, factor_ = 1;
    if (format.transforms_input)
      m.input_scale = random_values(k, Scalar::f32, false, input_scales_);
    if (format.transforms_input && may_reorder) {
      m.input_order = allocate(4 * k);
      for (Index slot = 0; slot < slots; ++slot) {
        auto* order = reinterpret_cast<std::int32_t*>(writable(m.input_order, slot));
        std::iota(order, order + k, 0);
        std::shuffle(order, order + k, generator);
      }
    }
    for (Index i = 0; i < slots * n * k; ++i)
      weights_.push_back(format.bits ? write_block_int(i / (n * k), i / k % n, i % k)
                                     : write_weight(i / (n * k), i / k % n, i % k));
  }

  Vector times(Index slot, const Vector& x) const {
    const Matrix& m = matrix;
    Vector input = x, out(&bias_[slot * m.n], &bias_[slot * m.n] + m.n);
    for (Index j = 0; format_.transforms_input && j < m.k; ++j) {
      const Index k = m.input_order ? load<std::int32_t>(m.input_order[slot] + 4 * j) : j;
      input[j] = x[k] * input_scales_[slot * m.k + k];
    }
    for (Index n = 0; n < m.n; ++n) {
      out[n] +=
          std::inner_product(input.begin(), input.end(), &weights_[(slot * m.n + n) * m.k], 0.0);
    }
    return out;
  }

 private:
  static char* writable(PerSlot tensor, Index slot) { return const_cast<char*>(tensor[slot]); }

  PerSlot allocate(Index bytes) { return {buffers_.emplace_back(slots_ * bytes).data(), bytes}; }

  PerSlot random_values(Index count, Scalar type, bool is_signed, Vector& values) {
    const PerSlot tensor = allocate(count * size_of(type));
    for (Index i = 0; i < slots_ * count; ++i) {
      values.push_back(write_random(writable(tensor, 0) + i * size_of(type), type, is_signed));
    }
    return tensor;
  }

  // These silence the outputs that pad the last panel, whose codes need not stand for zero.
  void zero_padding_scales() {
    const Matrix& m = matrix;
    const Index used = m.n % kPanel, size = size_of(m.scale_type);
    for (Index i = 0; used && !format_.shares_scales && i < slots_ * m.groups(); ++i) {
      char* panel = writable(m.scales, i / m.groups()) +
                    ((m.panels() - 1) * m.groups() + i % m.groups()) * kPanel * size;
      std::fill(panel + used * size, panel + kPanel * size, 0);
    }
  }

  void place_codes() {
    Matrix& m = matrix;
    const Index per_line = inputs_per_line(format_.codec), size = 4 / per_line;
    if (format_.layout == Layout::packed) {
      m.panel_stride = m.depth / (format_.bits ? 32 / low_bits() : per_line) * kLine;
      m.codes = allocate(m.panels() * m.panel_stride);
      return;
    }
    const Index steps[][2] = {{m.k, 1}, {1, m.n}, {2, 2 * m.n}, {3 * m.k, 3}};
    m.borrowed = true;
    m.n_step = steps[int(format_.layout) - 1][0] * size,
    m.k_step = steps[int(format_.layout) - 1][1] * size;
    m.panel_stride = kPanel * m.n_step;
    m.codes = allocate((m.n - 1) * m.n_step + (m.k - 1) * m.k_step + size);
  }

  int low_bits() const { return format_.bits < 4 ? 2 : 4; }

  void place_block_int() {
    Matrix& m = matrix;
    m.code_bits = format_.bits, m.group = format_.group, m.subgroups = format_.subgroups;
    m.is_narrow = format_.codec == Codec::int8, m.is_nonlinear = format_.is_nonlinear;
    m.scale_type = Scalar::f16;
    if (const int high = format_.bits - low_bits()) m.high = allocate(m.panels() * m.k * 2 * high);
    const int shift = m.subgroups > 1 ? 10 : 8;  // which keeps the outputs small
    random_levels(m.scales, m.subscales, scales_, shift);
    if (format_.has_offsets) random_levels(m.offsets, m.suboffsets, offsets_, shift);
  }

  // `values` is [slots, panels, groups, 16].
  void random_levels(PerSlot& coarse, PerSlot& fine, Vector& values, int shift) {
    const Matrix& m = matrix;
    const Index groups = m.groups(), supers = ceil_div(groups, m.subgroups);
    coarse = allocate(m.panels() * supers * 2 * kPanel);
    Vector units;
    for (Index i = 0; i < slots_ * m.panels() * supers * kPanel; ++i)
      units.push_back(write_random(writable(coarse, 0) + 2 * i, Scalar::f16, true, shift));
    if (m.subgroups > 1) fine = allocate(m.panels() * groups * kPanel);
    for (Index i = 0; i < slots_ * m.panels() * groups * kPanel; ++i) {
      const Index super = i / kPanel / groups * supers + i / kPanel % groups / m.subgroups;
      const int factor = fine ? int(below(16)) - 8 : 1;
      if (fine) writable(fine, 0)[i] = factor;
      values.push_back(units[super * kPanel + i % kPanel] * factor);
    }
  }

  double write_block_int(Index slot, Index n, Index k) {
    const Matrix& m = matrix;
    const Index panel = n / kPanel, band = m.panels() / 4, column = n % kPanel;
    const Index place = panel < 4 * band ? panel % 4 * band + panel / 4 : panel;
    const auto write = [&](PerSlot plane, int width, int field) {
      const Index per_line = 32 / width, line = (place * m.k + k) / per_line;
      writable(plane, slot)[line * kLine + 4 * column + k % 4] |= field << k % per_line / 4 * width;
    };
    const int code = below(1 << format_.bits), low = low_bits();
    write(m.codes, low, code % (1 << low));
    if (m.high) write(m.high, format_.bits - low, code >> low);
    constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
    const Index at = ((slot * m.panels() + panel) * m.groups() + k / m.group) * kPanel + column;
    if (m.offsets) return scales_[at] * code + offsets_[at];
    return scales_[at] * (m.is_nonlinear ? kLevels[code] : code - (1 << (format_.bits - 1)));
  }

  double write_weight(Index slot, Index n, Index k) {
    const Matrix& m = matrix;
    const Index per_line = inputs_per_line(format_.codec), column = n % kPanel, way = k % per_line;
    const Index group = (slot * m.panels() + n / kPanel) * m.groups() + (m.group ? k / m.group : 0);
    const double scale = m.scales ? scales_[group * m.scale_width + column % m.scale_width] : 1;
    const int zero = m.zeros         ? std::uint8_t(m.zeros.data[group * kPanel + column])
                     : per_line == 8 ? 8
                                     : 128;
    const Index panel = n / kPanel, band = m.panels() / 4;
    const Index place = panel < 4 * band ? panel % 4 * band + panel / 4 : panel;
    char* line = writable(m.codes, slot) + place * m.panel_stride + k / per_line * kLine;
    char* borrowed = m.borrowed ? writable(m.codes, slot) + n * m.n_step + k * m.k_step : nullptr;
    const auto write = [&](Index offset, Scalar type) {
      return factor_ * scale *
             write_random(borrowed ? borrowed : line + offset, type, true, shift_);
    };
    switch (format_.codec) {
      case Codec::f32:
        return write(4 * column, Scalar::f32);
      case Codec::bf16:
        return write(4 * column + 2 * way, Scalar::bf16);
      case Codec::f16:
        return write(2 * (kPanel * way + column), Scalar::f16);
      case Codec::e4m3:
        return write(2 * (kPanel * (way / 2) + column) + way % 2, Scalar::e4m3);
      default:
        break;
    }
    const int code = below(per_line == 8 ? 16 : 256);
    line[4 * column + way % 4] |= code << way / 4 * 4;
    constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return factor_ * scale *
           (format_.codec == Codec::e2m1 ? kE2m1[code % 8] * (code < 8 ? 1 : -1) : code - zero);
  }

  const Format format_;
  const Index slots_;
  std::list<std::vector<char>> buffers_;
  Vector weights_, scales_, offsets_, bias_, input_scales_;
  double factor_;
  int shift_ = 0;
};

inline double activate(const Activation& a, double gate, double up) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const double limit = a.limit, g = std::min(gate, limit), u = std::clamp(up, -limit, limit);
  const double gelu = gate * std::erfc(-gate / std::sqrt(2)) / 2;
  switch (a.kind) {
    case ActivationKind::swiglu:
      return g * sigmoid(g) * u;
    case ActivationKind::swiglu_clamp_after:
      return std::min(gate * sigmoid(gate), limit) * u;
    case ActivationKind::swiglu_bias:
      return g * sigmoid(a.alpha * g) * (u + a.beta);
    case ActivationKind::situ:
      return a.alpha * std::tanh(gate / a.alpha) * sigmoid(gate) * a.beta * std::tanh(up / a.beta);
    case ActivationKind::geglu:
      return gelu * up;
    case ActivationKind::geglu_tanh:
      return gate / 2 *
             (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3)))) * up;
    case ActivationKind::relu2:
      return gate > 0 ? gate * gate : 0;
    case ActivationKind::relu:
      return std::max(gate, 0.0);
    case ActivationKind::silu:
      return gate * sigmoid(gate);
    case ActivationKind::gelu:
      return gelu;
    case ActivationKind::identity:
      break;
  }
  return gate;
}

}  // namespace check
