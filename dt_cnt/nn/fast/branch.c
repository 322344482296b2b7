/* The two passes of branch.py, which sets W (the width of both layers).

   x is (rows, inputs). `saved` holds each row's hidden values, and the slopes of its two Mish. */

#include <omp.h>

#include "mish.h"
#include "products.h"

#define MANY 48 /* rows that are worked on together */

struct row { float hidden[W], slope1[W], slope2[W]; };

INLINE void activate(const float *restrict sums, const float *restrict bias, float *restrict out,
                     float *restrict slope) {
#pragma omp simd
  EACH(c, W) {
    float x = sums[c] + bias[c], value = mish(x);
    slope[c] = mish_slope(x), out[c] = value;
  }
}

void forward(long rows, long inputs, const float *x, const float *weight1, const float *bias1,
             const float *weight2, const float *bias2, struct row *saved, float *out) {
#pragma omp parallel
  {
    float panels1[inputs * W] ALIGNED, panels2[W * W] ALIGNED, sums[MANY][W] ALIGNED;
    pack_turned(inputs, W, weight1, panels1), pack_turned(W, W, weight2, panels2);
#pragma omp for nowait
    for (long first = 0; first < rows; first += MANY) {
      long some = MIN(MANY, rows - first);
      struct row *own = saved + first;
      product(some, inputs, W, x + first * inputs, inputs, 1, panels1, *sums, false, 0);
      EACH(i, some) activate(sums[i], bias1, own[i].hidden, own[i].slope1);
      product(some, W, W, own->hidden, 3 * W, 1, panels2, *sums, false, 0);
      EACH(i, some) activate(sums[i], bias2, out + (first + i) * W, own[i].slope2);
    }
  }
}

/* Add to a layer's gradients: its bias's (W), and then its weight's transpose (inputs, W). */
INLINE void collect(long rows, long inputs, const float *x, long down, const float *of_sums,
                    float *share) {
  float panels[MANY * W] ALIGNED;
  EACH(i, rows) EACH(c, W) share[c] += of_sums[i * W + c];
  pack(rows, W, of_sums, panels);
  product(inputs, rows, W, x, 1, down, panels, share + W, true, 0);
}

/* Sum the threads' shares in their order, so that a run repeats exactly. */
INLINE void total(long inputs, float **shares, float *of_weight, float *of_bias) {
#pragma omp for
  EACH(k, 1 + inputs) {
    float sums[W] = {0};
    EACH(t, omp_get_num_threads()) EACH(c, W) sums[c] += shares[t][k * W + c];
    EACH(c, W) *(k ? of_weight + c * inputs + k - 1 : of_bias + c) = sums[c];
  }
}

void backward(long rows, long inputs, const float *x, const float *weight2, const struct row *saved,
              const float *of_out, float *of_weight1, float *of_bias1, float *of_weight2,
              float *of_bias2) {
  float *shares1[omp_get_max_threads()], *shares2[omp_get_max_threads()];
#pragma omp parallel
  {
    float share1[(1 + inputs) * W] ALIGNED, share2[(1 + W) * W] ALIGNED = {0};
    float panels[W * W] ALIGNED, of_sums1[MANY][W] ALIGNED, of_sums2[MANY][W] ALIGNED;
    EACH(i, (1 + inputs) * W) share1[i] = 0;
    shares1[omp_get_thread_num()] = share1, shares2[omp_get_thread_num()] = share2;
    pack(W, W, weight2, panels);
#pragma omp for schedule(static)
    for (long first = 0; first < rows; first += MANY) {
      long some = MIN(MANY, rows - first);
      const struct row *own = saved + first;
      EACH(i, some) EACH(c, W) of_sums2[i][c] = of_out[(first + i) * W + c] * own[i].slope2[c];
      product(some, W, W, *of_sums2, W, 1, panels, *of_sums1, false, 0);
      EACH(i, some) EACH(c, W) of_sums1[i][c] *= own[i].slope1[c];
      collect(some, W, own->hidden, 3 * W, *of_sums2, share2);
      collect(some, inputs, x + first * inputs, inputs, *of_sums1, share1);
    }
    total(inputs, shares1, of_weight1, of_bias1);
    total(W, shares2, of_weight2, of_bias2);
  }
}
