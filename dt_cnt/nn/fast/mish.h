/* Mish from one exponential: with p = exp(x), w = p (p + 2), tanh(softplus(x)) is w / (w + 2). */

#define LINEAR 20 /* from here on, Mish is x in float32 */

#pragma omp declare simd notinbranch /* glibc has it for whole vectors */
float expf(float) __attribute__((const));

static inline float mish(float x) {
  float p = expf(x > LINEAR ? LINEAR : x), w = p * (p + 2);
  return x * (w / (w + 2));
}

static inline float mish_slope(float x) {
  float capped = x > LINEAR ? LINEAR : x;
  float p = expf(capped), w = p * (p + 2), share = 1 / (w + 2);
  return share * (w + 4 * p * (p + 1) * share * capped);
}
