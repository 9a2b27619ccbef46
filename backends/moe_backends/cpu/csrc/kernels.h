// What the layer and the vector kernels agree on.
//
// A projection is [N, K] = [outputs, inputs]. It is stored in panels of 16 outputs, and a panel is
// a run of 64-byte lines. A line holds the next few inputs' weights for all 16 outputs.
//
// The panels are dealt out to four equal bands, like cards, and any left over follow those. A task
// takes the next panel of each band. So a thread reads four long streams, which draw more from
// memory than one stream or many short ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// The kernels are compiled once for each instruction set. Anything they share with the rest must
// be inlined, or the linker could keep a copy with instructions that this CPU lacks.
#define MOE_INLINE inline __attribute__((always_inline))

namespace moe {

using Index = std::int64_t;

constexpr int kPanel = 16;
constexpr int kLine = 64;
// One task computes at most this many rows and panels. AMX gets through rows so fast that it takes
// more of them, to read the weights less often.
constexpr int kTaskRows = 96, kAmxTaskRows = 192;
constexpr int kTaskPanels = 4;
constexpr int kTaskColumns = kTaskPanels * kPanel;

enum class Scalar { f32, bf16, f16, e4m3, e8m0 };
enum class Codec { f32, bf16, f16, e4m3, int8, int8_zero, int4, int4_zero, e2m1 };
constexpr int kCodecs = 9;
// The form in which rows enter a product. It fixes the arithmetic.
// The last two are AMX's: blocks of 32 bf16 values, and three such blocks whose sum is exact fp32.
enum class Operand { f32, bf16, int8x32, int8x16, bf16x32, split_f32x32 };
constexpr int kOperands = 6;

enum class ActivationKind {
  swiglu,
  swiglu_clamp_after,
  swiglu_bias,
  situ,
  geglu,
  geglu_tanh,  // gated
  relu2,
  relu,
  silu,
  gelu,
  identity,
};

struct Activation {
  ActivationKind kind;
  float alpha, beta, limit;
  MOE_INLINE bool is_gated() const { return kind < ActivationKind::relu2; }
};

template <int kSize>
struct Int8Block {
  std::int8_t codes[kSize];
  std::int16_t sums[2];  // of the codes at positions 0 and 1, and 2 and 3, modulo 4
  float scale;
};

// A tensor with a leading slot axis. `data` is null if there is none.
struct PerSlot {
  const char* data = nullptr;
  Index stride = 0;  // bytes
  MOE_INLINE const char* operator[](Index slot) const { return data + slot * stride; }
  MOE_INLINE explicit operator bool() const { return data != nullptr; }
};

struct Matrix {
  Index n = 0, k = 0;
  Index depth = 0;  // k, padded to whole lines and whole operand blocks
  PerSlot codes;
  Index panel_stride = 0;  // bytes
  // Borrowed weights are not in panels: element (n, k) is n * n_step + k * k_step bytes in.
  bool borrowed = false;
  Index n_step = 0, k_step = 0;

  Index group = 0;  // inputs that share a scale; 0 for all
  PerSlot scales;   // [panels, groups, scale_width]
  Scalar scale_type = Scalar::f32;
  Index scale_width = kPanel;  // or 1, if a panel's outputs share their scales
  PerSlot zeros;               // uint8 [panels, groups, 16]
  // A BlockIntFormat has `code_bits`. If `is_narrow`, its codes are widened to Codec::int8's.
  int code_bits = 0;
  bool is_narrow = false, is_nonlinear = false;
  PerSlot high;                   // the codes' bits above 2 or 4, in lines of their own
  PerSlot offsets;                // fp16, as `scales`
  Index subgroups = 1;            // groups for each scale or offset
  PerSlot subscales, suboffsets;  // int8 [panels, groups, 16]
  PerSlot factor;              // one fp32 for the whole matrix
  PerSlot bias;
  Scalar bias_type = Scalar::f32;
  Index bias_step = 0;  // bytes
  PerSlot input_order;  // int32 [k]
  PerSlot input_scale;  // fp32 [k]

  MOE_INLINE Index panels() const { return (n + kPanel - 1) / kPanel; }
  MOE_INLINE Index groups() const { return group ? (k + group - 1) / group : 1; }
  MOE_INLINE bool transforms_input() const { return input_order || input_scale; }
  MOE_INLINE Index band_panels() const { return borrowed ? 0 : panels() / kTaskPanels; }
  MOE_INLINE bool is_banded(Index panel) const { return panel < kTaskPanels * band_panels(); }
  MOE_INLINE Index place(Index panel) const {
    return is_banded(panel) ? panel % kTaskPanels * band_panels() + panel / kTaskPanels : panel;
  }
  MOE_INLINE std::uintptr_t address(Index slot, Index panel) const {
    return reinterpret_cast<std::uintptr_t>(codes[slot]) + place(panel) * panel_stride;
  }
  // Bytes from `panel` to the next one of the same task.
  MOE_INLINE Index stride_after(Index panel) const {
    return (is_banded(panel) ? band_panels() : 1) * panel_stride;
  }
};

// out = rows x (some panels of one expert's matrix) + bias
struct Product {
  const Matrix* matrix;
  Index slot, first_panel;
  int panels;
  const char* const* rows;  // evenly spaced, if the product may run on AMX
  int num_rows;
  float* out;
  Index out_stride;     // floats
  std::uintptr_t next;  // the weights that this thread expects to need after these
};

// Inputs [first, last) of some rows, on their way to becoming operands of one expert's matrix.
// `first` starts a block. A matrix that reorders its inputs takes whole rows.
struct Inputs {
  const Matrix* matrix;
  Index slot, first, last;
  const char* from;  // the first row's input `first`
  Scalar type;
  char* to;  // the start of the first row's operand
  Index rows = 1, from_stride = 0, to_stride = 0;
};

// kTaskColumns inputs of one expert's matrix, on their way to four panels of its transpose.
struct Transposition {
  const Matrix* matrix;
  Index slot, first;
  Scalar type;  // f32 or bf16
  char* to;
  Index panel_stride;
};

// Some columns of one row in a backward pass. `gate` and `up` become their gradients, scaled by
// `weight` and rounded to `type`.
struct ActivationRow {
  float *gate, *up;
  const float* dhidden;
  float weight;
  Scalar type;
  int columns;
};

// One projection of a LoRA adapter: a is [slots, rank, inputs], and b [slots, rank, outputs].
struct LowRank {
  Index rank = 0;
  float scale = 0;
  Scalar type = Scalar::f32;
  PerSlot a, b;
  Index a_rank_step = 0, a_step = 0, b_rank_step = 0, b_step = 0;  // bytes
};

// out += scale * (a x) b
struct LowRankProduct {
  const LowRank* factors;
  Index index;  // along their first axis
  const char* x;
  Scalar x_type;
  float* out;  // padded to whole panels
  Index inputs, outputs;
  const LowRank* next;  // with `next_index`, the factors to fetch meanwhile
  Index next_index;
};

// y = x / rms(x) * (offset + weight)
struct Norm {
  const char* weight;
  Scalar type;  // of x, y and the weight
  Index size;
  float epsilon, offset;
  bool rounds_twice;  // before the weight is applied, too
};

// y = x * cos + (-second half of x, first half of x) * sin, rounded as torch's operations round.
struct Rotation {
  const char *x, *cos, *sin;
  char* y;
  Scalar type;
  Index size;
};

// Symmetric integer codes for one row, in their canonical form, and a scale for each group.
struct Quantization {
  int bits;
  Index inputs, group;
  Scalar weight_type, scale_type;
};

struct Kernels {
  void (*multiply[kOperands][kCodecs])(const Product&);  // null where there is no such pairing
  bool uses_amx[kOperands][kCodecs];
  void (*prepare[kOperands])(const Inputs&);
  void (*transpose[kCodecs])(const Transposition&);
  void (*add_low_rank)(const LowRankProduct&);
  // The result replaces `gate`. Rows are kTaskColumns apart.
  void (*activate)(const Activation&, float* gate, const float* up, int rows, int columns);
  // Returns the dot product of the hidden values and `dhidden`.
  float (*activate_back)(const Activation&, const ActivationRow&);
  void (*weighted_sum)(const float* const* rows, const float* weights, Index count, Index size,
                       Scalar, char* out);
  void (*normalize)(const Norm&, const char* x, char* y);
  void (*rotate)(const Rotation&);
  // False if a weight or a scale is not finite.
  bool (*quantize)(const Quantization&, const char* weights, char* codes, char* scales);
  // Each returns how much it did, in operations or in bytes.
  double (*spin[kOperands])(Index rounds);
  double (*read)(const char* data, Index bytes);
};

// A matrix, and the kernels that multiply by it.
struct Linear {
  const Kernels* kernels;
  Codec codec;
  Operand operand;
  Matrix matrix;
};

template <class T>
MOE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MOE_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
MOE_INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

MOE_INLINE constexpr Index least(Index a, Index b) { return a < b ? a : b; }
MOE_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
MOE_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

MOE_INLINE constexpr int size_of(Scalar type) {
  return type == Scalar::f32 ? 4 : type == Scalar::bf16 || type == Scalar::f16 ? 2 : 1;
}

MOE_INLINE constexpr int inputs_per_line(Codec codec) {
  if (codec == Codec::f32) return 1;
  if (codec == Codec::bf16 || codec == Codec::f16) return 2;
  return codec == Codec::int4 || codec == Codec::int4_zero || codec == Codec::e2m1 ? 8 : 4;
}

MOE_INLINE constexpr int inputs_per_block(Operand operand) {
  if (operand == Operand::f32 || operand == Operand::bf16) return 1;
  return operand == Operand::int8x16 ? 16 : 32;
}

MOE_INLINE constexpr Index operand_bytes(Operand operand, Index inputs) {
  if (operand == Operand::int8x32) return inputs / 32 * sizeof(Int8Block<32>);
  if (operand == Operand::int8x16) return inputs / 16 * sizeof(Int8Block<16>);
  if (operand == Operand::bf16x32) return ceil_div(inputs, 32) * kLine;
  if (operand == Operand::split_f32x32) return ceil_div(inputs, 32) * 3 * kLine;
  return inputs * (operand == Operand::f32 ? 4 : 2);
}

// One fp32, bf16 or fp16 value.
MOE_INLINE float load_float(const char* from, Scalar type) {
  if (type == Scalar::f32) return load<float>(from);
  const std::uint32_t bits = load<std::uint16_t>(from);
  if (type == Scalar::bf16) return bits_as<float>(bits << 16);
  const std::uint32_t rest = bits & 0x7FFF, rebias = rest >= 0x7C00 ? 224 : 112;
  const float size = rest < 0x400 ? rest * 0x1p-24f : bits_as<float>((rest << 13) + (rebias << 23));
  return bits & 0x8000 ? -size : size;
}

}  // namespace moe
