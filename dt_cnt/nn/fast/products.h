/* Small matrix products, for kernels that use the result while it is in the cache. */

#include <stdbool.h>
#include <xmmintrin.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif
#define ROWS 6 /* a tile of ROWS x VECTORS sums fills most of the registers */
#ifndef VECTORS
#define VECTORS (LANES / 4)
#endif
#define WIDE (LANES * VECTORS)
#define EACH(i, n) for (long i = 0; i < (n); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define AT(place) (*(vector *)(place))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Copy b (depth, width) to panels (width / WIDE, depth, WIDE), which a product reads in order. */
INLINE void pack(long depth, long width, const float *b, float *panels) {
  EACH(k, depth) EACH(p, width / WIDE) EACH(v, VECTORS)
    AT(panels + (p * depth + k) * WIDE + v * LANES) = AT(b + k * width + p * WIDE + v * LANES);
}

/* The same from b's transpose (width, depth). */
INLINE void pack_turned(long depth, long width, const float *turned, float *panels) {
  for (long j = 0; j < width; j += 4) {
    float *to = panels + j / WIDE * depth * WIDE + j % WIDE;
    for (long k = 0; k + 4 <= depth; k += 4) {
      __builtin_prefetch(turned + (j + 8) * depth + 4 * k);
      __m128 four[4];
      EACH(i, 4) four[i] = _mm_loadu_ps(turned + (j + i) * depth + k);
      _MM_TRANSPOSE4_PS(four[0], four[1], four[2], four[3]);
      EACH(i, 4) _mm_storeu_ps(to + (k + i) * WIDE, four[i]);
    }
    for (long k = depth / 4 * 4; k < depth; k++)
      EACH(i, 4) to[k * WIDE + i] = turned[(j + i) * depth + k];
  }
}

/* Memory that is needed next. A product fetches it bit by bit, so that nothing waits for it later.
   Fetching past an array's end does nothing. */
struct span { const void *from; long bytes; };
#define SPANS 4

/* A function of its own, or gcc runs out of registers. */
static __attribute__((noipa)) void tile(long rows, long depth, const float *a, long down,
                                        long along, const float *panel, float *out, long width,
                                        bool add, const char *ahead, long pace) {
  vector sums[ROWS][VECTORS] = {0};
  long k = 0;
#pragma GCC unroll 2
  do {
    __builtin_prefetch(ahead + k * pace, 0, 2);
    EACH(i, ROWS) EACH(v, VECTORS)
      sums[i][v] += a[MIN(i, rows - 1) * down + k * along] * AT(panel + k * WIDE + v * LANES);
  } while (++k < depth);
  EACH(i, ROWS) if (i < rows) EACH(v, VECTORS) {
    if (add) sums[i][v] += AT(out + i * width + v * LANES);
    AT(out + i * width + v * LANES) = sums[i][v];
  }
}

/* Write or add a (rows, depth) times the packed b to out. a's strides are `down` and `along`. */
INLINE void product(long rows, long depth, long width, const float *a, long down, long along,
                    const float *panels, float *out, bool add, const struct span *next) {
  long across = width / WIDE, tiles = (rows + ROWS - 1) / ROWS * across;
  EACH(n, tiles) {
    long top = n / across * ROWS, p = n % across;
    struct span span = next ? next[n % SPANS] : (struct span){a, 0};
    long piece = span.bytes / ((tiles + SPANS - 1) / SPANS);
    tile(MIN(ROWS, rows - top), depth, a + top * down, down, along, panels + p * depth * WIDE,
         out + top * width + p * WIDE, width, add, (char *)span.from + n / SPANS * piece,
         (piece + depth - 1) / depth);
  }
}
