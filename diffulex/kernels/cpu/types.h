/* Rows in any dtype. A kernel widens a row to floats, computes, and narrows the result. */

#pragma once

#include "tile.h"

enum { F32, BF16, F16, I8, FP8, U4, FP4 }; /* As `KINDS` in library.py. */

typedef short half __attribute__((may_alias));
typedef union { float value; unsigned bits; } Float;

INLINE long size_of(long type) { return type == F32 ? 4 : type <= F16 ? 2 : 1; }

/* Inlined, its loops would double the time to compile. */
__attribute__((noipa, unused))
static float *convert(float *restrict room, const void *from, long type, long at, long n) {
    const half *halves = (const half *)from + at;
    const signed char *bytes = (const signed char *)from + at;
    /* The bits of a narrow float move into a float's fields, where only the exponent's bias is wrong. */
#define EACH_ELEMENT for (long j = 0; j < n; j++) room[j]
    if (type == BF16) EACH_ELEMENT = (Float){.bits = (unsigned)halves[j] << 16}.value;
    else if (type == I8) EACH_ELEMENT = bytes[j];
    else if (type == F16) EACH_ELEMENT = (Float){.bits = (unsigned)halves[j] << 13 & 0x8fffffff}.value * 0x1p112f;
    else EACH_ELEMENT = (Float){.bits = (unsigned)bytes[j] << 20 & 0x87ffffff}.value * 0x1p120f;
    return room;
}

/* Elements `at` to `at + n` as floats: where they lie if they are floats, and otherwise in `room`. */
INLINE const float *widen(float *room, const void *from, long type, long at, long n) {
    return type == F32 ? (const float *)from + at : convert(room, from, type, at, n);
}

/* Where to compute the floats that `narrow` will get, so that float32 needs no copy. */
INLINE float *draft(float *room, void *to, long type, long at) { return type == F32 ? (float *)to + at : room; }

/* Stores floats as float32 or bfloat16, rounding to the nearest even as PyTorch does. */
INLINE void narrow(void *to, long type, long at, const float *from, long n) {
    if (type == BF16)
        for (long j = 0; j < n; j++) {
            const unsigned bits = (Float){from[j]}.bits;
            ((half *)to)[at + j] = (from[j] != from[j] ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
    else if ((float *)to + at != from)
        __builtin_memcpy((float *)to + at, from, n * sizeof *from);
}

/* The largest magnitude. Compared as bits, a NaN wins. */
INLINE float peak_of(const float *x, long n) {
    unsigned peak = 0;
    for (long j = 0; j < n; j++) peak = MAX(peak, (Float){x[j]}.bits & 0x7fffffff);
    return (Float){.bits = peak}.value;
}

/* The nearest whole number, ties to even, for |x| < 2^22. */
INLINE int rounded(float x) { return (Float){x + 12582912.f}.bits - (Float){12582912.f}.bits; }
