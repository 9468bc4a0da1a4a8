/* What the kernels share: vectors, and an exponential that vectorises.
 *
 * Every tensor is contiguous. Each result is summed in float32 and in one fixed order, whatever the batch and the
 * number of threads. The build sets LANES, the floats in a vector.
 */

#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

/* GCC lets it alias floats as it is. With may_alias, GCC 12 spills the sums and a product takes half as long again. */
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

enum { WIDTH = 2 * LANES }; /* Of a tile. */
typedef float Lanes[WIDTH] __attribute__((aligned(64)));

/* e^x for x <= 0, within two units in the last place. It is 0 below -87, and NaN for NaN. */
INLINE float exp_of(float x) {
    /* Adding 1.5 * 2^23 rounds x / ln 2 to a whole number n, which then lies in the low bits. */
    union { float value; unsigned bits; } power = {x * 1.44269504f + 12582912.f};
    const float n = power.value - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    power.bits = (power.bits + 127) << 23;
    return x < -87 ? 0 : (1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)))) * power.value;
}
