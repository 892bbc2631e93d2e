// The stand-in for weight_only.cuh has what the weights need of this file.
#include "weight_only.cuh"
