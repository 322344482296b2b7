/* The two passes of layer_norm.py, which sets C (the channels) and E (the embedding's size).

   x is (steps * tokens, C), e is (steps, E) and weight is (2 C, E). of_x is the gradient of x.
   `saved` holds each step's scale (steps, C), then the tokens' means and inverse deviations. */

#include <math.h>
#include <omp.h>

#include "products.h"

#define EPS 1e-5f
#define FEW (2 * ROWS) /* steps that are worked on together */
#define MANY 120       /* steps whose gradients stay in the cache until they are used */
#define CHANNELS(c) for (long c = 0; c < C; c += LANES)
#define FROM(array, step, size) {array + (step) * (size), sizeof(float) * FEW * (size)}

INLINE float mean_of(vector sums) {
  int __attribute__((vector_size(4 * LANES))) places = {0};
  EACH(l, LANES) places[l] = l;
  for (int half = LANES / 2; half; half /= 2) sums += __builtin_shuffle(sums, places ^ half);
  return sums[0] / C;
}

/* In three loops, so that one token's sum need not wait for another's. */
INLINE void moments(long tokens, const float *x, float *restrict means, float *restrict inverses) {
  EACH(t, tokens) {
    vector sums = {0};
    CHANNELS(c) sums += AT(x + t * C + c);
    means[t] = mean_of(sums);
  }
  EACH(t, tokens) {
    vector squares = {0};
    CHANNELS(c) squares += (AT(x + t * C + c) - means[t]) * (AT(x + t * C + c) - means[t]);
    inverses[t] = mean_of(squares);
  }
  EACH(t, tokens) inverses[t] = 1 / sqrtf(inverses[t] + EPS);
}

void forward(long steps, long tokens, const float *x, const float *e, const float *weight,
             const float *gamma, const float *beta, float *saved, float *out) {
  float *means = saved + steps * C, *inverses = means + steps * tokens;
#pragma omp parallel
  {
    float panels[E * 2 * C] ALIGNED, change[FEW][2 * C] ALIGNED;
    pack_turned(E, 2 * C, weight, panels);
#pragma omp for nowait
    for (long first = 0; first < steps; first += FEW) {
      long rows = MIN(FEW, steps - first), start = first * tokens;
      struct span next[] = {FROM(x, first, tokens * C), FROM(out, first, tokens * C),
                            FROM(saved, first, C), FROM(e, first + FEW, E)};
      product(rows, E, 2 * C, e + first * E, E, 1, panels, *change, false, next);
      moments(rows * tokens, x + start * C, means + start, inverses + start);
      EACH(i, rows) {
        float *scale = saved + (first + i) * C, *shift = change[i] + C;
        CHANNELS(c) AT(scale + c) = AT(change[i] + c) + AT(gamma + c);
        CHANNELS(c) AT(shift + c) += AT(beta + c);
        for (long t = start + i * tokens; t < start + (i + 1) * tokens; t++) {
          float mean = means[t], inverse = inverses[t];
          CHANNELS(c) {
            vector normal = (AT(x + t * C + c) - mean) * inverse;
            AT(out + t * C + c) = normal * AT(scale + c) + AT(shift + c);
          }
        }
      }
    }
  }
}

/* Write one token's of_x, and add to the gradients (2 C) of its scale and shift. */
INLINE void token_backward(const float *x, const float *of_out, const float *scale, float mean,
                           float inverse, float *of_x, float *of_change) {
  vector levels = {0}, slopes = {0}; /* every input also moves its token's mean and variance */
  CHANNELS(c) {
    vector of_shift = AT(of_out + c), of_scale = of_shift * (AT(x + c) - mean) * inverse;
    levels += of_shift * AT(scale + c), slopes += of_scale * AT(scale + c);
    AT(of_change + c) += of_scale, AT(of_change + C + c) += of_shift;
  }
  float level = mean_of(levels), slope = mean_of(slopes) * inverse;
  CHANNELS(c)
    AT(of_x + c) = (AT(of_out + c) * AT(scale + c) - level - (AT(x + c) - mean) * slope) * inverse;
}

/* of_e is added to. The other gradients are written. */
void backward(long steps, long tokens, const float *x, const float *e, const float *weight,
              const float *saved, const float *of_out, float *of_e, float *of_x, float *of_weight,
              float *of_gamma, float *of_beta) {
  const float *means = saved + steps * C, *inverses = means + steps * tokens;
  enum { ROW = 2 * C + 16 }; /* rows a power of two apart would push each other out of the cache */
  struct share { float weight[2 * C][E], terms[2 * C]; } *shares[omp_get_max_threads()];
#pragma omp parallel
  {
    long threads = omp_get_num_threads(), thread = omp_get_thread_num();
    long start = steps * thread / threads, end = steps * (thread + 1) / threads;
    float panels[2 * C * E] ALIGNED, of_change[MANY][ROW] ALIGNED, packed_e[MANY * E] ALIGNED;
    struct share own ALIGNED;
    shares[thread] = start < end ? &own : 0;
    EACH(c, 2 * C) own.terms[c] = 0;
    pack(2 * C, E, weight, panels);
    for (long first = start; first < end; first += MANY) {
      long rows = MIN(MANY, end - first);
      for (long top = 0; top < rows; top += FEW) {
        long few = MIN(FEW, rows - top), later = first + top + FEW;
        for (long i = top, step = first + top; i < top + few; i++, step++) {
          EACH(c, 2 * C) of_change[i][c] = 0;
          for (long t = step * tokens; t < (step + 1) * tokens; t++)
            token_backward(x + t * C, of_out + t * C, saved + step * C, means[t], inverses[t],
                           of_x + t * C, of_change[i]);
          EACH(c, 2 * C) own.terms[c] += of_change[i][c];
        }
        struct span next[] = {FROM(x, later, tokens * C), FROM(of_e, later, E),
                              FROM(of_x, later, tokens * C), FROM(saved, later, C)};
        float *sums = of_e + (first + top) * E;
        product(few, 2 * C, E, of_change[top], ROW, 1, panels, sums, true, next);
      }
      pack(rows, E, e + first * E, packed_e);
      product(2 * C, rows, E, *of_change, 1, ROW, packed_e, *own.weight, first > start, 0);
    }
#pragma omp barrier
#pragma omp for /* in the threads' order, so that a run repeats exactly */
    EACH(c, 2 * C) {
      float term = 0, row[E] = {0};
      EACH(t, threads) if (shares[t]) {
        term += shares[t]->terms[c];
        EACH(k, E) row[k] += shares[t]->weight[c][k];
      }
      EACH(k, E) of_weight[c * E + k] = row[k];
      *(c < C ? of_gamma + c : of_beta + c - C) = term;
    }
  }
}
