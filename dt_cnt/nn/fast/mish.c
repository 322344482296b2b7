/* The two passes of mish.py. */

#include "mish.h"

void forward(long count, const float *restrict x, float *restrict out) {
#pragma omp parallel for simd
  for (long i = 0; i < count; i++) out[i] = mish(x[i]);
}

void backward(long count, const float *restrict x, const float *restrict of_out,
              float *restrict of_x) {
#pragma omp parallel for simd
  for (long i = 0; i < count; i++) of_x[i] = of_out[i] * mish_slope(x[i]);
}
