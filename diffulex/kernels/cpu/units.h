/* A tile of a product on each of the CPU's multipliers.
 *
 * All of them take 32-bit words, which hold one float, a pair of bfloat16 or four int8, so one layout serves them all:
 * sums[r][j] += x[r][k] . panel[k][j] for each k below n, in that order.
 */

#include <immintrin.h>

#include "types.h"

enum { FLOATS, PAIRS, BYTES }; /* What a word holds. The number of inputs in it is 1 << that. */
enum { CHUNK = 128 };          /* Words of a row that are multiplied at a time. A panel's then stay in the L1 cache. */

typedef int words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Chunk[CHUNK];

/* Vectors take a row as BYTES with a scale for each GROUP words, so that an outlier costs only its neighbours their
 * precision. A group's sum begins at its `start`. This takes the room of two chunks. */
enum { GROUP = 8 };
typedef union {
    struct { int codes[CHUNK], starts[CHUNK / GROUP]; float scales[CHUNK / GROUP]; };
    Chunk room[2];
} Rounded;

#ifdef __AMX_TILE__
enum { AMX = 1 };
#else
enum { AMX = 0 };
#endif

#ifdef __AVX512BF16__
enum { HAS_PAIRS = 1 };
#define ADD_PAIRS(sum, a, b) (vector) _mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b)
/* Two vectors of floats as one of pairs. */
INLINE vector paired(vector even, vector odd) {
    const words turns = (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    return (vector)_mm512_permutexvar_epi16((__m512i)turns, (__m512i)_mm512_cvtne2ps_pbh((__m512)odd, (__m512)even));
}
#else
enum { HAS_PAIRS = 0 };
#define ADD_PAIRS(sum, a, b) sum
#define paired(even, odd) even
#endif

/* These instructions want one side unsigned, so the weights get 128 added, which a group's `start` takes out again.
 * What VNNI multiplies in one instruction takes AVX2 two multiplications, and four in floats. */
#if defined __AVX512VNNI__
enum { HAS_BYTES = 1, TALL_IN_BYTES = 12 };
#define ADD_BYTES(sum, a, b) (words) _mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#elif defined __AVXVNNI__
enum { HAS_BYTES = 1, TALL_IN_BYTES = 6 };
#define ADD_BYTES(sum, a, b) (words) _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
#elif LANES == 8
enum { HAS_BYTES = 1, TALL_IN_BYTES = 5 };
#define ADD_BYTES(sum, a, b) \
    sum + (words)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1))
#else
enum { HAS_BYTES = 0, TALL_IN_BYTES = 1 };
#define ADD_BYTES(sum, a, b) sum
#endif

/* The memory that is fetched during the arithmetic: `pace` bytes for each word of depth. */
typedef struct { const char *at; long pace; } Ahead;

INLINE void fetch(Ahead *ahead) {
    __builtin_prefetch(ahead->at, 0, 2);
    if (LANES == 16) __builtin_prefetch(ahead->at + ahead->pace / 2, 0, 2);
    ahead->at += ahead->pace;
}

/* The rows of a tile in vector registers, of which AVX2 has 16 and AVX-512 has 32. */
enum { TALL = LANES == 16 ? 12 : 6 };

INLINE void byte_tile_of(const int height, Lanes *sums, const Rounded *x, const words *panel, long n, Ahead ahead) {
    for (long group = 0; group < n / GROUP; group++) {
        words sum[TALL][2];
        UNROLLED for (int r = 0; r < height; r++) sum[r][0] = sum[r][1] = (words){0} + x[r].starts[group];
        UNROLLED for (int i = 0; i < GROUP; i++) {
            const long k = group * GROUP + i;
            fetch(&ahead);
            const words a[2] = {panel[2 * k] ^ ~0x7f7f7f7f, panel[2 * k + 1] ^ ~0x7f7f7f7f};
            UNROLLED for (int r = 0; r < height; r++) {
                const words b = (words){0} + x[r].codes[k];
                UNROLLED for (int h = 0; h < 2; h++) {
                    sum[r][h] = ADD_BYTES(sum[r][h], a[h], b);
                    /* GCC would put off the additions, and spill what it has multiplied. */
                    if (LANES == 8) __asm__("" : "+x"(sum[r][h]));
                }
            }
        }
        UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int h = 0; h < 2; h++)
            ((vector *)sums[r])[h] += __builtin_convertvector(sum[r][h], vector) * x[r].scales[group];
    }
}

INLINE void vector_tile_of(const int unit, const int height, Lanes *sums, const Chunk *x, const float *panel, long n,
                           Ahead ahead) {
    vector sum[TALL][2];
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int h = 0; h < 2; h++) sum[r][h] = ((vector *)sums[r])[h];
#pragma GCC unroll 2
    for (long k = 0; k < n; k++) {
        fetch(&ahead);
        const vector a[2] = {((const vector *)panel)[2 * k], ((const vector *)panel)[2 * k + 1]};
        UNROLLED for (int r = 0; r < height; r++) {
            const vector b = (vector)((words){0} + (int)(Float){x[r][k]}.bits);
            UNROLLED for (int h = 0; h < 2; h++)
                sum[r][h] = unit == FLOATS ? sum[r][h] + a[h] * x[r][k] : ADD_PAIRS(sum[r][h], a[h], b);
        }
    }
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int h = 0; h < 2; h++) ((vector *)sums[r])[h] = sum[r][h];
}

/* Only a constant unit and height keep the sums in registers. */
INLINE void vector_tile(const int unit, long height, Lanes *sums, const Chunk *x, const float *panel, long n,
                        Ahead ahead) {
#define CASE(h) case h: \
    if (unit != BYTES && h <= TALL) vector_tile_of(unit, h, sums, x, panel, n, ahead); \
    if (unit == BYTES && h <= TALL_IN_BYTES) byte_tile_of(h, sums, (Rounded *)x, (words *)panel, n, ahead); \
    break;
    switch (height) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}

#ifdef __AMX_TILE__
/* Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights: each 16 rows of 16 words. */
static const struct { char palette[16]; short bytes[16]; char rows[16]; } TILES = {
    {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
#define claim_tiles() _tile_loadconfig(&TILES)
#define release_tiles() _tile_release()

/* All of a step's fetches at once would take the buffers that loading a tile needs. */
INLINE void fetch_quarter(Ahead *ahead) {
    for (long line = 0; line < 4 * ahead->pace; line += 64) __builtin_prefetch(ahead->at + line, 0, 2);
    ahead->at += 4 * ahead->pace;
}

/* Weights that only one tile reads needn't stay in the L1 cache. */
#define LOAD_WEIGHTS(to, from) \
    if (ahead.pace == sizeof(Lanes)) _tile_stream_loadd(to, from, sizeof(Lanes)); \
    else _tile_loadd(to, from, sizeof(Lanes))

/* It takes 16 or 32 rows, whatever those past `height` hold, and n is a multiple of 16. */
INLINE void amx_tile(const int unit, long height, Lanes *sums, const Chunk *x, const float *panel, long n,
                     Ahead ahead) {
#define ADD(sum, a, b) if (unit == PAIRS) _tile_dpbf16ps(sum, a, b); else _tile_dpbssd(sum, a, b)
#define EACH_SUM(move) \
    move(0, sums[0], sizeof *sums); move(1, sums[0] + 16, sizeof *sums); \
    if (height > 16) { move(2, sums[16], sizeof *sums); move(3, sums[16] + 16, sizeof *sums); }
#ifdef __SANITIZE_ADDRESS__ /* It can't see into these instructions, so show it their last words. */
    const volatile float *ends[] = {x[(height - 1) | 15] + n, sums[(height - 1) | 15] + WIDTH, panel + n * WIDTH};
    for (int i = 0; i < 3; i++) ends[i][-1];
#endif
    __asm__ volatile("" ::: "memory"); /* GCC's intrinsics don't say that they read or write it. */
    EACH_SUM(_tile_loadd)
    for (long k = 0; k < n; k += 16) {
        _tile_loadd(4, x[0] + k, sizeof *x);
        LOAD_WEIGHTS(6, panel + k * WIDTH);
        ADD(0, 4, 6);
        fetch_quarter(&ahead);
        LOAD_WEIGHTS(7, panel + k * WIDTH + 16);
        ADD(1, 4, 7);
        fetch_quarter(&ahead);
        if (height > 16) { _tile_loadd(5, x[16] + k, sizeof *x); ADD(2, 5, 6); }
        fetch_quarter(&ahead);
        if (height > 16) { ADD(3, 5, 7); }
        fetch_quarter(&ahead);
    }
    EACH_SUM(_tile_stored)
    __asm__ volatile("" ::: "memory");
}
#else
#define claim_tiles()
#define release_tiles()
#define amx_tile(...) (void)0
#endif

INLINE long tiles_for(long unit, long rows) {
    return AMX && unit != FLOATS ? CEIL(rows, 32) : unit == BYTES ? CEIL(rows, TALL_IN_BYTES) : CEIL(rows, TALL);
}

/* Each tile fetches its share of what is ahead. Vector tiles are alike in height: a short one waits on its sums. */
static void add_tiles(long unit, long rows, Lanes *sums, const Chunk *x, const float *panel, long n, Ahead ahead) {
    for (long left = tiles_for(unit, rows), height; left; left--, rows -= height, sums += height) {
        height = AMX && unit != FLOATS ? MIN(rows, 32) : CEIL((int)rows, (int)left);
        if (unit == FLOATS) vector_tile(FLOATS, height, sums, x, panel, n, ahead);
        else if (AMX) amx_tile(unit, height, sums, x, panel, n, ahead);
        else if (HAS_PAIRS && unit == PAIRS) vector_tile(PAIRS, height, sums, x, panel, n, ahead);
        else if (HAS_BYTES) vector_tile(BYTES, height, sums, x, panel, n, ahead);
        ahead.at += ahead.pace * n, x += unit == BYTES && !AMX ? 2 * height : height;
    }
}
