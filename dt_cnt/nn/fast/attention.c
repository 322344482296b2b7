/* The kernel of attention.py, which sets D (a head's size).

   All arrays are (batch, tokens, heads, D). The tokens of q lie q_row apart, and so for k and v.
   Each lane of a vector works on a query of its own, so softmax needs no sum across lanes. */

#include <math.h>

#define VECTORS 2
#include "products.h"

#define FAR -60.f /* so far below the top score, a weight adds nothing, and may be denormal */

#pragma omp declare simd notinbranch /* glibc has it for whole vectors */
float expf(float) __attribute__((const));

/* Turn the scores of the queries from `first` on into weights, and give each query's total. */
INLINE void weigh(int first, int keys, float scores[][WIDE], float *restrict totals) {
  float tops[WIDE];
  EACH(i, WIDE) tops[i] = scores[0][i], totals[i] = 0;
  for (int key = 1; key < keys; key++) {
#pragma omp simd
    for (int i = 0; i < WIDE; i++)
      tops[i] = (key <= first + i) & (scores[key][i] > tops[i]) ? scores[key][i] : tops[i];
  }
  for (int key = 0; key < keys; key++) {
#pragma omp simd
    for (int i = 0; i < WIDE; i++) {
      float gap = scores[key][i] - tops[i], weight = expf(gap);
      totals[i] += scores[key][i] = (key > first + i) | (gap < FAR) ? 0 : weight;
    }
  }
}

void forward(long batch, long tokens, long heads, long q_row, long k_row, long v_row,
             const float *q, const float *k, const float *v, float *out) {
#pragma omp parallel for collapse(2)
  EACH(b, batch) EACH(h, heads) {
    long start = b * tokens, column = h * D;
    float queries[D][WIDE] ALIGNED, scores[tokens][WIDE] ALIGNED, mixed[D][WIDE] ALIGNED;
    float totals[WIDE];
    for (long first = 0; first < tokens; first += WIDE) {
      long keys = MIN(first + WIDE, tokens);
      EACH(i, WIDE) EACH(d, D)
        queries[d][i] = q[(start + MIN(first + i, keys - 1)) * q_row + column + d];
      EACH(d, D) EACH(i, WIDE) queries[d][i] *= 1 / sqrtf(D);
      product(keys, D, WIDE, k + start * k_row + column, k_row, 1, *queries, *scores, false, 0);
      weigh(first, keys, scores, totals);
      product(D, keys, WIDE, v + start * v_row + column, 1, v_row, *scores, *mixed, false, 0);
      EACH(d, D) EACH(i, WIDE) mixed[d][i] /= totals[i];
      EACH(i, keys - first) EACH(d, D)
        out[(start + first + i) * heads * D + column + d] = mixed[d][i];
    }
  }
}
