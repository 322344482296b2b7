/* norms.py's backward pass over images (examples, pixels, channels). */

#define EACH(i, n) for (long i = 0; i < (n); i++)

/* Add each example's sums of of_out and of of_out (x - mean) to `plain` and `weighted`. */
void sums(long examples, long pixels, long channels, const float *restrict x,
          const float *restrict of_out, const float *restrict mean, float *restrict plain,
          float *restrict weighted) {
#pragma omp parallel for
  EACH(b, examples) EACH(p, pixels) {
    long at = (b * pixels + p) * channels;
#pragma omp simd
    EACH(c, channels) {
      plain[b * channels + c] += of_out[at + c];
      weighted[b * channels + c] += of_out[at + c] * (x[at + c] - mean[c]);
    }
  }
}

/* Each example has gains of its own. The slopes and offsets are the batch's. */
void combine(long examples, long pixels, long channels, const float *restrict x,
             const float *restrict of_out, const float *restrict gain, const float *restrict slope,
             const float *restrict offset, float *restrict of_x) {
#pragma omp parallel for
  EACH(b, examples) EACH(p, pixels) {
    long at = (b * pixels + p) * channels;
#pragma omp simd
    EACH(c, channels)
      of_x[at + c] = x[at + c] * slope[c] + offset[c] + of_out[at + c] * gain[b * channels + c];
  }
}
