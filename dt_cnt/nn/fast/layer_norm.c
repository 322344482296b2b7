/* The two passes of layer_norm.py, which sets C (the channels) and E (the embedding's size).

   x is (steps * tokens, C), e is (steps, E) and weight is (2 C, E). of_x is the gradient of x. */

#include <math.h>
#include <omp.h>
#include <stdbool.h>

#define EPS 1e-5f
#define ROWS 6    /* a tile of ROWS x VECTORS sums fills most of the registers */
#define STEPS 120 /* at most, whose gradients stay in the cache until they are used */
#ifdef __AVX512F__
#define LANES 16
#define VECTORS 4
#else
#define LANES 8
#define VECTORS 2
#endif
#define EACH(i, n) for (long i = 0; i < (n); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Write or add a (rows, depth) b (depth, width) to out. a's strides are `down` and `along`. */
INLINE void product(long rows, long depth, long width, const float *a, long down, long along,
                    const float *b, float *out, bool add) {
  for (long j = 0; j < width; j += LANES * VECTORS)
    for (long top = 0; top < rows; top += ROWS) {
      vector sums[ROWS][VECTORS] = {0};
      EACH(k, depth) EACH(i, ROWS) {
        float factor = a[MIN(top + i, rows - 1) * down + k * along];
        EACH(v, VECTORS) sums[i][v] += factor * ((vector *)(b + k * width + j))[v];
      }
      EACH(i, ROWS) if (top + i < rows) EACH(v, VECTORS) {
        vector *place = (vector *)(out + (top + i) * width + j) + v;
        if (add) sums[i][v] += *place;
        *place = sums[i][v];
      }
    }
}

/* Start fetching a later token than this from memory. Past the last, that does nothing. */
INLINE void fetch_ahead(const float *token) {
  EACH(line, C / 16) __builtin_prefetch(token + 6 * C + 16 * line);
}

/* `saved` gets each step's scale (steps, C), then each token's mean and inverse deviation. */
void forward(long steps, long tokens, const float *restrict x, const float *e, const float *weight,
             const float *gamma, const float *beta, float *restrict saved, float *restrict out) {
  float turned[E][2 * C] ALIGNED, *moments = saved + steps * C;
#pragma omp parallel
  {
#pragma omp for
    for (long k = 0; k < E; k += 8)
      EACH(c, 2 * C) EACH(l, 8) turned[k + l][c] = weight[c * E + k + l];
#pragma omp for nowait
    for (long first = 0; first < steps; first += ROWS) {
      float change[ROWS][2 * C] ALIGNED;
      long rows = MIN(ROWS, steps - first);
      product(rows, E, 2 * C, e + first * E, E, 1, (float *)turned, (float *)change, false);
      EACH(i, rows) {
        float *scale = saved + (first + i) * C, *shift = change[i] + C;
        EACH(c, C) scale[c] = change[i][c] + gamma[c], shift[c] += beta[c];
        EACH(t, tokens) {
          long token = (first + i) * tokens + t;
          const float *in = x + token * C;
          fetch_ahead(in), fetch_ahead(out + token * C);
          float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
          EACH(c, C) sum += in[c];
          float mean = sum / C;
#pragma omp simd reduction(+ : squares)
          EACH(c, C) squares += (in[c] - mean) * (in[c] - mean);
          float inverse = 1 / sqrtf(squares / C + EPS);
          moments[2 * token] = mean, moments[2 * token + 1] = inverse;
          EACH(c, C) out[token * C + c] = (in[c] - mean) * inverse * scale[c] + shift[c];
        }
      }
    }
  }
}

/* Write one token's of_x, and add to the gradients (2 C) of its scale and shift. */
INLINE void token_backward(const float *restrict x, const float *restrict of_out,
                           const float *restrict scale, float mean, float inverse,
                           float *restrict of_x, float *restrict of_change) {
  fetch_ahead(x), fetch_ahead(of_out), fetch_ahead(of_x);
  float level = 0, slope = 0; /* every input also moves its token's mean and variance */
#pragma omp simd reduction(+ : level, slope)
  EACH(c, C) {
    float of_scale = of_out[c] * (x[c] - mean) * inverse;
    of_change[c] += of_scale, of_change[C + c] += of_out[c];
    level += of_out[c] * scale[c], slope += of_scale * scale[c];
  }
  level /= C, slope *= inverse / C;
  EACH(c, C) of_x[c] = (of_out[c] * scale[c] - level - (x[c] - mean) * slope) * inverse;
}

void backward(long steps, long tokens, const float *x, const float *e, const float *weight,
              const float *saved, const float *of_out, float *of_x, float *of_e, float *of_weight,
              float *of_gamma, float *of_beta) {
  const float *moments = saved + steps * C;
  struct share { float weight[2 * C][E], terms[2 * C]; } *shares[omp_get_max_threads()];
#pragma omp parallel
  {
    long threads = omp_get_num_threads(), thread = omp_get_thread_num();
    long end = steps * (thread + 1) / threads;
    struct share own ALIGNED = {0};
    shares[thread] = &own;
    for (long first = steps * thread / threads; first < end; first += STEPS) {
      float of_change[STEPS][2 * C] ALIGNED;
      long rows = MIN(STEPS, end - first);
      EACH(i, rows) {
        long step = first + i;
        EACH(c, 2 * C) of_change[i][c] = 0;
        for (long t = step * tokens; t < (step + 1) * tokens; t++)
          token_backward(x + t * C, of_out + t * C, saved + step * C, moments[2 * t],
                         moments[2 * t + 1], of_x + t * C, of_change[i]);
        EACH(c, 2 * C) own.terms[c] += of_change[i][c];
      }
      float *both = (float *)of_change;
      product(rows, 2 * C, E, both, 2 * C, 1, weight, of_e + first * E, false);
      product(2 * C, rows, E, both, 1, 2 * C, e + first * E, (float *)own.weight, true);
    }
#pragma omp barrier
#pragma omp for /* in the threads' order, so that a run repeats exactly */
    EACH(c, 2 * C) {
      float term = 0, row[E] = {0};
      EACH(t, threads) {
        term += shares[t]->terms[c];
        EACH(k, E) row[k] += shares[t]->weight[c][k];
      }
      EACH(k, E) of_weight[c * E + k] = row[k];
      *(c < C ? of_gamma + c : of_beta + c - C) = term;
    }
  }
}
