// 16-bit activations by prepared NVFP4 weights.
#include "prepared_fp4.cuh"

using Weights = Fp4Weights<Nvfp4Scales>;

#include "fp4_entry.cuh"
