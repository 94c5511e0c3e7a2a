/* What all of our C code shares: the CPU's widest vector of floats, and arithmetic that a compiler can vectorise. */

#pragma once

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
#define LINE 16 /* numbers in a cache line */
#define INLINE static inline __attribute__((always_inline))

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }

/* exp(x) as 2^n exp(r). It is right to about one part in 10^7. */
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    float n = rintf(x * 1.44269504f);
    float r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, of which the first multiplies exactly */
    float series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * series)));
    union { uint32_t bits; float value; } power = {((uint32_t)(int32_t)n + 127) << 23};
    return series * power.value;
}
