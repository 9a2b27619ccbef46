// Compiled once for each instruction set. A dot-product extension supplies only the kernels that
// it improves, over those of the set that it extends.
#include "activations.h"
#include "dequantize.h"
#include "low_rank.h"
#include "multiply.h"
#include "peaks.h"
#include "pointwise.h"
#include "quantize.h"
#include "slopes.h"
#if defined(MOE_AMX)
#include "amx_bf16.h"
#include "amx_int8.h"
#endif

namespace moe::MOE_PATH {

template <class... Tiles>
void offer(Kernels& kernels) {
  ((kernels.multiply[int(Tiles::kOperand)][int(Tiles::kCodec)] = multiply<Tiles>), ...);
}

template <class... Codecs>
void offer_floats(Kernels& kernels) {
  offer<FloatTile<Codecs>...>(kernels);
  ((kernels.transpose[int(Codecs::kCodec)] = transpose<Codecs>), ...);
}

#if defined(MOE_AMX)
template <Operand... kForms>
void offer_bf16_amx(Kernels& kernels) {
  ((kernels.multiply[int(kForms)][int(Codec::bf16)] = Bf16Amx<kForms>::multiply,
    kernels.uses_amx[int(kForms)][int(Codec::bf16)] = true,
    kernels.prepare[int(kForms)] = prepare_bf16_blocks<kForms>),
   ...);
}

template <class... Codecs>
void offer_int8_amx(Kernels& kernels) {
  ((kernels.multiply[int(Operand::int8x32)][int(Codecs::kCodec)] = Int8Amx<Codecs>::multiply,
    kernels.uses_amx[int(Operand::int8x32)][int(Codecs::kCodec)] = true),
   ...);
}
#endif

void install(Kernels& kernels) {
#if defined(MOE_AMX)
  offer_bf16_amx<Operand::bf16x32, Operand::split_f32x32>(kernels);
  // Not Int8Zero: a code less its zero point needs nine bits.
  offer_int8_amx<Int8, Int4, Int4Zero, E2m1>(kernels);
  kernels.spin[int(Operand::bf16x32)] = spin_amx<Operand::bf16x32>;
  kernels.spin[int(Operand::int8x32)] = spin_amx<Operand::int8x32>;
#elif defined(MOE_BF16_DOT)
  offer<FloatTile<Bf16Dot>>(kernels);
  kernels.prepare[int(Operand::bf16)] = prepare_floats<Scalar::bf16>;
  kernels.spin[int(Operand::bf16)] = spin<Operand::bf16>;
#else
  offer<Int8Tile<Codec::int8, 32>, Int8Tile<Codec::int8_zero, 32>, Int8Tile<Codec::int4, 32>,
        Int8Tile<Codec::int4_zero, 32>, Int8Tile<Codec::e2m1, 32>, Int8Tile<Codec::e2m1, 16>,
        Int8Tile<Codec::int8, 16>>(kernels);

  kernels.spin[int(Operand::int8x32)] = spin<Operand::int8x32>;
#endif

#if !defined(MOE_BF16_DOT) && !defined(MOE_INT8_DOT)
  offer_floats<F32, Bf16, F16, E4m3, Int8, Int8Zero, LookedUp<Int4>, Int4Zero, LookedUp<E2m1>>(
      kernels);
  kernels.add_low_rank = add_low_rank<>;
  kernels.prepare[int(Operand::f32)] = prepare_floats<Scalar::f32>;
  kernels.prepare[int(Operand::int8x32)] = prepare_int8<Operand::int8x32>;
  kernels.prepare[int(Operand::int8x16)] = prepare_int8<Operand::int8x16>;
  kernels.activate = activate<>;
  kernels.activate_back = activate_back<>;
  kernels.weighted_sum = weighted_sum;
  kernels.normalize = normalize;
  kernels.rotate = rotate;
  kernels.quantize = quantize<>;
  kernels.spin[int(Operand::f32)] = spin<Operand::f32>;
  kernels.read = read;
#endif
}

}  // namespace moe::MOE_PATH
