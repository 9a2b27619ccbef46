// What the drivers of a backward pass share: a product by a matrix's transpose, a task at a time.
#pragma once

#include "workspace.h"

namespace moe {

using TaskOutput = float[kAmxTaskRows * kTaskColumns];

// For rows of `size` values. If they are bf16 and the path multiplies such values, the weights are
// rounded to bf16 too.
struct Transposed {
  Transposed(const Kernels& kernels, Scalar rows, Index size)
      : with(arithmetic(kernels, rows)),
        type(with.operand == Operand::f32 ? Scalar::f32 : Scalar::bf16) {
    shape.n = kTaskColumns, shape.k = size, shape.depth = round_up(size, kPanel);
    shape.panel_stride = row_stride(shape.depth * kPanel * size_of(type));
  }

  Index bytes() const { return kTaskPanels * shape.panel_stride; }
  Index input_stride() const { return with.input_stride(shape); }

  // kTaskColumns of a matrix's inputs from `first` on, for the rows' values from `offset` on.
  void stage(const Linear& linear, Index slot, Index first, Index offset, char* to) const {
    linear.kernels->transpose[int(linear.codec)]({&linear.matrix, slot, first, type,
                                                  to + offset * kPanel * size_of(type),
                                                  shape.panel_stride});
  }

  void multiply(const char* staged, int panels, const char* const* rows, int count, float* out,
                Index out_stride) const {
    Matrix m = shape;
    m.codes.data = staged;
    with.multiply({&m, 0, 0, panels, rows, count, out, out_stride, m.address(0, 0)});
  }

  Arithmetic with;
  Scalar type;
  Matrix shape;

 private:
  static Arithmetic arithmetic(const Kernels& kernels, Scalar rows) {
    for (const Operand form : {Operand::bf16x32, Operand::bf16}) {
      if (rows == Scalar::bf16 && kernels.multiply[int(form)][int(Codec::bf16)])
        return {kernels, Codec::bf16, form};
    }
    return {kernels, Codec::f32, Operand::f32};
  }
};

}  // namespace moe
