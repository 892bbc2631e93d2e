// bfloat16 activations, or with FP8_INPUT E4M3 ones, by prepared MXFP4 weights.
#include "prepared_fp4.cuh"

static_assert(BFLOAT);
using Weights = Fp4Weights<Mxfp4Scales>;

#include "fp4_entry.cuh"
