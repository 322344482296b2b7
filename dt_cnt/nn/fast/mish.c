/* mish.py's two passes. With p = exp(x) and w = p (p + 2), tanh(softplus(x)) is w / (w + 2). */

#define LINEAR 20 /* from here on, Mish is x in float32 */

#pragma omp declare simd notinbranch /* glibc has it for whole vectors */
float expf(float) __attribute__((const));

void forward(long count, const float *restrict x, float *restrict out) {
#pragma omp parallel for simd
  for (long i = 0; i < count; i++) {
    float p = expf(x[i] > LINEAR ? LINEAR : x[i]), w = p * (p + 2);
    out[i] = x[i] * (w / (w + 2));
  }
}

void backward(long count, const float *restrict x, const float *restrict of_out,
              float *restrict of_x) {
#pragma omp parallel for simd
  for (long i = 0; i < count; i++) {
    float capped = x[i] > LINEAR ? LINEAR : x[i];
    float p = expf(capped), w = p * (p + 2), share = 1 / (w + 2);
    of_x[i] = of_out[i] * share * (w + 4 * p * (p + 1) * share * capped);
  }
}
