/* Makes the kernels take their VNNI path on any CPU, with vpdpbusd as Intel's manual defines it. */

#include <immintrin.h>

typedef long long Register __attribute__((vector_size(4 * LANES)));

__attribute__((noinline, unused)) static Register dpbusd(Register sum, Register a, Register b) {
    union { Register all; int words[LANES]; unsigned char u[4 * LANES]; signed char s[4 * LANES]; }
        out = {sum}, left = {a}, right = {b};
    for (int i = 0; i < 4 * LANES; i++) out.words[i / 4] += left.u[i] * right.s[i];
    return out.all;
}

#define _mm256_dpbusd_avx_epi32 dpbusd
#define _mm512_dpbusd_epi32 dpbusd
#if LANES == 16
#define __AVX512VNNI__
#else
#define __AVXVNNI__
#endif
