// The Python module. Tensors arrive as addresses; binding.py vouches for what lies there.
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <numeric>
#include <stdexcept>

#include "backward.h"
#include "block.h"
#include "grouped.h"
#include "paths.h"
#include "threads.h"
#include "workspace.h"

namespace nb = nanobind;

namespace moe {
namespace {

using Address = std::uintptr_t;
using Stack = std::pair<Address, Index>;  // a tensor's address, and the bytes from slot to slot
using Strides = std::tuple<Index, Index, Index>;  // in elements
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

PerSlot per_slot(Stack stack) { return {at<const char>(stack.first), stack.second}; }

const Kernels& kernels_of(const std::string& name) {
  for (const Path& path : available_paths()) {
    if (path.name == name) return path.kernels;
  }
  throw std::invalid_argument("this CPU or this build has no path named " + name);
}

const Kernels& kernels_with(const std::string& path, Codec codec, Operand operand) {
  const Kernels& kernels = kernels_of(path);
  if (!kernels.multiply[int(operand)][int(codec)])
    throw std::invalid_argument("the path " + path + " has no such product");
  return kernels;
}

Matrix borrowed_matrix(Index n, Index k, Index depth, Stack codes, Index n_step, Index k_step) {
  Matrix matrix;
  matrix.n = n, matrix.k = k, matrix.depth = depth;
  matrix.codes = per_slot(codes), matrix.panel_stride = kPanel * n_step;
  matrix.borrowed = true, matrix.n_step = n_step, matrix.k_step = k_step;
  return matrix;
}

// The better of two rounds of `work`, which returns how much one thread did.
template <class Work>
double best_rate(int threads, Work work) {
  double best = 0;
  for (int round = 0; round < 2; ++round) {
    std::vector<double> done(threads);
    const auto start = std::chrono::steady_clock::now();
    in_parallel(threads, [&](Worker worker) { done[worker.index] = work(worker); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / seconds.count());
  }
  return best;
}

// Ends the calling thread's OpenMP team, which starts again when it is next needed. A forked child
// would wait for those threads for ever. The runtime is torch's, and may be too old to do this.
void end_threads() {
  if (void* pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all")) {
    reinterpret_cast<int (*)(int)>(pause)(/*omp_pause_soft=*/1);
  }
}

void bind_enums(nb::module_& m) {
#define MOE_VALUE(type, name) .value(#name, type::name)
  // clang-format off
  nb::enum_<Scalar>(m, "Scalar")
      MOE_VALUE(Scalar, f32) MOE_VALUE(Scalar, bf16) MOE_VALUE(Scalar, f16)
      MOE_VALUE(Scalar, e4m3) MOE_VALUE(Scalar, e8m0);
  nb::enum_<Codec>(m, "Codec")
      MOE_VALUE(Codec, f32) MOE_VALUE(Codec, bf16) MOE_VALUE(Codec, f16) MOE_VALUE(Codec, e4m3)
      MOE_VALUE(Codec, int8) MOE_VALUE(Codec, int8_zero) MOE_VALUE(Codec, int4)
      MOE_VALUE(Codec, int4_zero) MOE_VALUE(Codec, e2m1);
  nb::enum_<Operand>(m, "Operand")
      MOE_VALUE(Operand, f32) MOE_VALUE(Operand, bf16) MOE_VALUE(Operand, int8x32)
      MOE_VALUE(Operand, int8x16) MOE_VALUE(Operand, bf16x32);
  nb::enum_<Scoring>(m, "Scoring")
      MOE_VALUE(Scoring, softmax) MOE_VALUE(Scoring, sigmoid) MOE_VALUE(Scoring, sqrt_softplus);
  using Kind = ActivationKind;
  nb::enum_<Kind>(m, "ActivationKind")
      MOE_VALUE(Kind, swiglu) MOE_VALUE(Kind, swiglu_clamp_after) MOE_VALUE(Kind, swiglu_bias)
      MOE_VALUE(Kind, situ) MOE_VALUE(Kind, geglu) MOE_VALUE(Kind, geglu_tanh)
      MOE_VALUE(Kind, relu2) MOE_VALUE(Kind, relu) MOE_VALUE(Kind, silu) MOE_VALUE(Kind, gelu)
      MOE_VALUE(Kind, identity);
  // clang-format on
#undef MOE_VALUE
}

void bind_matrix(nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix")
      .def_static("packed",
                  [](Index n, Index k, Index depth, Stack codes, Index panel_stride) {
                    Matrix matrix;
                    matrix.n = n, matrix.k = k, matrix.depth = depth;
                    matrix.codes = per_slot(codes), matrix.panel_stride = panel_stride;
                    return matrix;
                  })
      .def_static("borrowed", borrowed_matrix)
      .def("set_scales",
           [](Matrix& self, Stack scales, Scalar type, Index group, Index width) {
             self.scales = per_slot(scales), self.scale_type = type;
             self.group = group, self.scale_width = width;
           })
      .def("set_bias",
           [](Matrix& self, Stack bias, Scalar type, Index step) {
             self.bias = per_slot(bias), self.bias_type = type, self.bias_step = step;
           })
      .def("transforms_input", [](const Matrix& self) { return self.transforms_input(); })
      .def("set_zeros", [](Matrix& self, Stack s) { self.zeros = per_slot(s); })
      .def("set_block_int",
           [](Matrix& self, int bits, bool is_narrow, bool is_nonlinear, Index subgroups) {
             self.code_bits = bits, self.is_narrow = is_narrow, self.is_nonlinear = is_nonlinear;
             self.subgroups = subgroups;
           })
      .def("set_high", [](Matrix& self, Stack s) { self.high = per_slot(s); })
      .def("set_offsets", [](Matrix& self, Stack s) { self.offsets = per_slot(s); })
      .def("set_subscales", [](Matrix& self, Stack s) { self.subscales = per_slot(s); })
      .def("set_suboffsets", [](Matrix& self, Stack s) { self.suboffsets = per_slot(s); })
      .def("set_factor", [](Matrix& self, Stack s) { self.factor = per_slot(s); })
      .def("set_input_order", [](Matrix& self, Stack s) { self.input_order = per_slot(s); })
      .def("set_input_scale", [](Matrix& self, Stack s) { self.input_scale = per_slot(s); });
}

void bind_experts(nb::module_& m) {
  nb::class_<Experts>(m, "Experts")
      .def("__init__",
           [](Experts* self, ActivationKind kind, float alpha, float beta, float limit, Index slots,
              const Linear& gate, const Linear& up, const Linear& down) {
             new (self) Experts{{kind, alpha, beta, limit}, slots, gate, up, down};
           })
      .def(
          "run",
          [](const Experts& self, Address x, Scalar x_type, Address ids, Address weights, Address y,
             Scalar y_type, Index tokens, Index top_k, int threads) {
            run(self, {at<const char>(x), x_type, at<const std::int32_t>(ids),
                       at<const float>(weights), at<char>(y), y_type, tokens, top_k, threads});
          },
          WithoutGil())
      .def(
          "run_backward",
          [](const Experts& self, Address dy, Address dweights, Address x, Scalar x_type,
             Address ids, Address weights, Address dx, Scalar dx_type, Index tokens, Index top_k,
             int threads) {
            run_backward(self,
                         {at<const char>(x), x_type, at<const std::int32_t>(ids),
                          at<const float>(weights), at<char>(dx), dx_type, tokens, top_k, threads},
                         at<const char>(dy), at<float>(dweights));
          },
          WithoutGil())
      .def(
          "run_with_adapters",
          [](const Experts& self, const std::vector<Adapter>& adapters, Address adapter_ids,
             const std::vector<Index>& factors_of_slot, Address x, Scalar x_type, Address ids,
             Address weights, Address y, Scalar y_type, Index tokens, Index top_k, int threads) {
            run(self, {at<const char>(x), x_type, at<const std::int32_t>(ids),
                       at<const float>(weights), at<char>(y), y_type, tokens, top_k, threads, nullptr,
                       adapters.data(), at<const std::int32_t>(adapter_ids), factors_of_slot.data()});
          },
          WithoutGil());
  nb::class_<LowRank>(m, "LowRank")
      .def(nb::init<>())
      .def("__init__", [](LowRank* self, Index rank, float scale, Scalar type, Address a,
                          Strides a_steps, Address b, Strides b_steps) {
        const Index size = size_of(type);
        const auto [a_slot, a_rank, a_step] = a_steps;
        const auto [b_slot, b_rank, b_step] = b_steps;
        new (self) LowRank{rank,          scale,         type,
                           per_slot({a, a_slot * size}), per_slot({b, b_slot * size}),
                           a_rank * size, a_step * size, b_rank * size, b_step * size};
      });
  nb::class_<Adapter>(m, "Adapter")
      .def("__init__", [](Adapter* self, const LowRank& gate, const LowRank& up,
                          const LowRank& down) { new (self) Adapter{gate, up, down}; });
  nb::class_<Routing>(m, "Routing")
      .def("__init__",
           [](Routing* self, Index experts, Index top_k, Scoring scoring, bool renormalize,
              float epsilon, float floor, float factor, Address bias, Index groups,
              Index kept_groups, bool by_two) {
             new (self) Routing{experts, top_k,       scoring, renormalize,
                                epsilon, floor,       factor,  at<const float>(bias),
                                groups,  kept_groups, by_two};
           })
      .def(
          "run",
          [](const Routing& self, Address logits, Scalar type, Index tokens, Address ids,
             Address weights, int threads) {
            route(self, at<const char>(logits), type, tokens, at<std::int32_t>(ids),
                  at<float>(weights), threads);
          },
          WithoutGil());
}

void bind_dense(nb::module_& m) {
  nb::class_<Linear>(m, "Linear")
      .def("__init__",
           [](Linear* self, const std::string& path, Codec codec, Operand operand,
              const Matrix& matrix) {
             new (self) Linear{&kernels_with(path, codec, operand), codec, operand, matrix};
           })
      .def(
          "run",
          [](const Linear& self, Address x, Address y, Scalar type, Index rows, int threads) {
            run(self, {at<const char>(x), type, at<char>(y), type, rows, threads});
          },
          WithoutGil())
      .def("transforms_input", [](const Linear& self) { return self.matrix.transforms_input(); })
      .def(
          "run_grouped",
          [](const Linear& self, Address x, Scalar type, Address y,
             const std::vector<std::pair<Index, Index>>& counts, bool transposed, int threads) {
            const GroupedCall call = {at<const char>(x), type, at<float>(y), counts, threads};
            transposed ? run_transposed(self, call) : run(self, call);
          },
          WithoutGil());
  // One call, where building a Matrix and a Linear would take three.
  m.def(
      "linear",
      [](const std::string& path, Operand operand, Address weight, Address bias, Index n, Index k,
         Address x, Address y, Scalar type, Index rows, int threads) {
        const Index size = size_of(type);
        const Codec codec = type == Scalar::f32    ? Codec::f32
                            : type == Scalar::bf16 ? Codec::bf16
                                                   : Codec::f16;
        Matrix matrix = borrowed_matrix(n, k, round_up(k, 4 / size), {weight, 0}, k * size, size);
        matrix.bias = per_slot({bias, 0}), matrix.bias_type = type, matrix.bias_step = size;
        run(Linear{&kernels_with(path, codec, operand), codec, operand, matrix},
            {at<const char>(x), type, at<char>(y), type, rows, threads});
      },
      WithoutGil());
  m.def(
      "rms_norm",
      [](const std::string& path, Address weight, Index size, float epsilon, float offset,
         bool rounds_twice, Address x, Address y, Scalar type, Index rows, int threads) {
        run(kernels_of(path),
            Norm{at<const char>(weight), type, size, epsilon, offset, rounds_twice},
            at<const char>(x), at<char>(y), rows, threads);
      },
      WithoutGil());
  m.def(
      "rotate",
      [](const std::string& path, Address cos, Address sin, Index angle_rows, Address x, Address y,
         Scalar type, Index tokens, Index heads, Index size, int threads) {
        run(kernels_of(path),
            Rotation{at<const char>(x), at<const char>(cos), at<const char>(sin), at<char>(y), type,
                     size},
            tokens, heads, angle_rows, threads);
      },
      WithoutGil());
  m.def(
      "quantize",
      [](const std::string& path, Address weight, Scalar type, Index n, Index k, int bits,
         Index group, Address codes, Address scales, Scalar scale_type, int threads) {
        return quantize(kernels_of(path), {bits, k, group, type, scale_type},
                        at<const char>(weight), at<char>(codes), at<char>(scales), n, threads);
      },
      WithoutGil());
}

void bind_block(nb::module_& m) {
  nb::class_<Block>(m, "Block")
      .def(nb::init<Experts, Linear, Routing, std::optional<Experts>, std::optional<Linear>,
                    Index>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def(
          "run",
          [](const Block& self, Address x, Address y, Scalar type, Address ids, Index rows,
             int threads) {
            run(self, {at<const char>(x), type, at<char>(y), type, rows, threads},
                at<std::int32_t>(ids));
          },
          WithoutGil());
}

void bind_runtime(nb::module_& m) {
  m.def("set_own_threads", [](int threads) {
    omp_set_num_threads(threads);
    if (threads == 1) end_threads();  // with no smaller team to join, the others would spin on
  });
  m.def("end_threads", end_threads);
  m.def("prefer_huge_pages",
        [](Address data, Index bytes) { prefer_huge_pages(at<char>(data), bytes); });
}

void bind_inspection(nb::module_& m) {
  m.def("paths", [] {
    std::vector<std::string> names;
    for (const Path& path : available_paths()) names.push_back(path.name);
    return names;
  });
  m.def("has_product", [](const std::string& path, Codec codec, Operand operand) {
    return kernels_of(path).multiply[int(operand)][int(codec)] != nullptr;
  });
  m.def("scratch_bytes", [] { return workspace.scratch.size(); });
  m.def("starting_shares",
        [](const std::vector<std::int32_t>& ids, Index slots, Index panels, int threads) {
          SortedPairs pairs;
          pairs.sort(ids.data(), ids.size(), 1, slots, kTaskRows);
          Division division;
          division.divide(pairs.blocks, panels, threads);
          std::vector<std::vector<std::tuple<Index, int, Index, int>>> shares(threads);
          Task task;
          for (int thread = 0; thread < threads; ++thread) {
            while (division.claim(thread, task)) {
              const RowBlock& block = pairs.blocks[task.block];
              shares[thread].emplace_back(block.first, block.rows, task.first_panel, task.panels);
            }
          }
          return shares;
        });
  m.def(
      "multiply_rate",
      [](const std::string& path, Operand operand, int threads) {
        const auto spin = kernels_of(path).spin[int(operand)];
        if (!spin) throw std::invalid_argument("the path " + path + " has no such product");
        return best_rate(threads, [&](Worker) { return spin(1'000'000); });
      },
      WithoutGil());
  m.def(
      "read_bandwidth",
      [](const std::string& path, Address address, Index bytes, int threads) {
        const auto read = kernels_of(path).read;
        const char* data = at<const char>(address);
        return best_rate(threads, [&](Worker w) {
          const Index lines = bytes / kLine;
          return read(data + w.first(lines) * kLine, (w.last(lines) - w.first(lines)) * kLine);
        });
      },
      WithoutGil());
}

}  // namespace
}  // namespace moe

NB_MODULE(_kernels, m) {
  nb::set_leak_warnings(false);  // a layer may well be alive when the interpreter exits
  moe::bind_enums(m);
  moe::bind_matrix(m);
  moe::bind_dense(m);
  moe::bind_experts(m);
  moe::bind_block(m);
  moe::bind_runtime(m);
  moe::bind_inspection(m);
}
