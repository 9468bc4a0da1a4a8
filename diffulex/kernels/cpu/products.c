/* Products with weights in panels. panels.py describes the layout.
 *
 * A step has few rows, so reading the weights takes about as long as multiplying by them. A thread fetches the weights
 * that come next while it works on these, and so pays for only the longer of the two.
 */

#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "units.h"

enum { BLOCK = 192 };  /* Rows that stay in the cache while all panels pass. */
enum { LEAD = 16384 }; /* Bytes between the weights in use and those being fetched. */

/* A block of rows as the multiplier takes them: [chunks][height][CHUNK] words. As BYTES, a row takes two lines. For
 * vectors they are a `Rounded`. AMX can't scale a group's sums in its tiles, so it takes the high and the low byte of
 * a row that is rounded to 16 bits as a whole, and `scales` has that row's. */
typedef struct {
    long unit, depth, height;
    Chunk *lines;
    float scales[BLOCK];
} Rows;

INLINE long per_word(long type) { return type >= U4 ? 8 : 4 / size_of(type); }
INLINE long lines_for(long unit) { return unit == BYTES ? 2 : 1; }

/* Every other lane of two vectors, from lane `first` on. */
INLINE words alternate(words a, words b, const int first) {
    words lanes;
    UNROLLED for (int j = 0; j < LANES; j++) lanes[j] = 2 * j + first;
    return __builtin_shuffle(a, b, lanes);
}

INLINE words greater(words a, words b) { return (a & (a > b)) | (b & ~(a > b)); }

/* Lane i is the sum or the greatest of all lanes of v[i]. Reducing each on its own takes several times as long. */
INLINE words reduced(words v[LANES], const int is_sum) {
    UNROLLED for (int n = LANES / 2; n; n /= 2) UNROLLED for (int i = 0; i < n; i++) {
        const words even = alternate(v[2 * i], v[2 * i + 1], 0), odd = alternate(v[2 * i], v[2 * i + 1], 1);
        if (is_sum) v[i] = even + odd;
        else v[i] = greater(even, odd);
    }
    return v[0];
}

/* Rounds n floats, and zeros after them up to a whole group. AVX2 adds two neighbours' products in 16 bits, so their
 * sum must fit a byte too. That costs normal values a third of a bit, and little beside an outlier. */
static void round_groups(Rounded *restrict out, const float *restrict x, long n) {
    enum { SIZE = 4 * GROUP, VECTORS = SIZE / LANES, MAGNITUDE = 0x7fffffff }; /* Compared as bits, a NaN wins. */
    float room[4 * CHUNK];
    if (n % SIZE) x = memcpy(memset(room, 0, sizeof room), x, 4 * n);
    for (long first = 0; first < CEIL(n, SIZE); first += LANES) {
        const long count = MIN(LANES, CEIL(n, SIZE) - first);
        const words *in = (const words *)x + first * VECTORS;
        words each[LANES] = {0};
        for (long group = 0; group < count; group++) UNROLLED for (int i = 0; i < VECTORS; i += 2) {
            const words a = in[group * VECTORS + i], b = in[group * VECTORS + i + 1];
            const words pairs = (words)((vector)alternate(a, b, 0) + (vector)alternate(a, b, 1));
            each[group] = greater(greater(each[group], pairs & MAGNITUDE), greater(a & MAGNITUDE, b & MAGNITUDE));
        }
        const vector scales = (vector)greater(reduced(each, 0), (words)((vector){0} + 1e-30f)) / 127;
        const vector factors = 1 / scales;
        for (long group = 0; group < count; group++) {
            int codes[SIZE];
            for (int j = 0; j < SIZE; j++) codes[j] = rounded(x[(first + group) * SIZE + j] * factors[group]);
            for (int j = 0; j < SIZE; j++) ((signed char *)out->codes)[(first + group) * SIZE + j] = codes[j];
            each[group] = (words){0};
            UNROLLED for (int i = 0; i < VECTORS; i++) each[group] += ((words *)codes)[i];
        }
        *(vector *)(out->scales + first) = scales, *(words *)(out->starts + first) = -128 * reduced(each, 1);
    }
}

/* Lays out a row of x as row r of the block. */
static void take(Rows *rows, long r, const void *x, long type, long inputs) {
    const long unit = rows->unit, step = CHUNK << unit;
    float room[unit == BYTES ? inputs : CHUNK];
    const float *whole = unit == BYTES ? widen(room, x, type, 0, inputs) : 0;
    if (AMX && unit == BYTES) rows->scales[r] = MAX(1e-30f, peak_of(whole, inputs)) / (127 * 256);
    for (long at = 0; at < rows->depth << unit; at += step) {
        const long n = MAX(0, MIN(step, inputs - at));
        Chunk *line = rows->lines + at / step * rows->height + r * lines_for(unit);
        if (n < step) memset(line, 0, lines_for(unit) * sizeof *line);
        if (unit == FLOATS) memcpy(line, widen(room, x, type, at, n), 4 * n);
        else if (unit == PAIRS) memcpy(line, (const short *)x + at, 2 * n);
        else if (!AMX) round_groups((Rounded *)line, whole + at, n);
        else {
            signed char *restrict high = (signed char *)line[0], *restrict low = (signed char *)line[1];
            const float factor = 1 / rows->scales[r];
            for (long j = 0; j < n; j++) {
                const int code = rounded(whole[at + j] * factor);
                high[j] = (code + 128) >> 8, low[j] = code;
            }
        }
    }
}

/* Weight i of each word, as ../formats.py defines it. */
INLINE vector weight_of(const int type, words word, const int i, vector zero, vector scale) {
    if (type == BF16) return i ? (vector)(word & ~0xffff) : (vector)(word << 16);
    if (type == U4) return (__builtin_convertvector(word >> 4 * i & 15, vector) - zero) * scale;
    if (type == I8) return (__builtin_convertvector(word << (24 - 8 * i) >> 24, vector) - zero) * scale;
    if (type == FP8) return (vector)(word << (24 - 8 * i) >> 4 & ~0x780fffff) * 0x1p120f * scale;
    const words size = (words)(__builtin_shuffle((vector){0, 0.5, 1, 1.5, 2, 3, 4, 6}, word >> 4 * i & 7) * scale);
    return (vector)(((size + 0x7fff + (size >> 16 & 1)) & ~0xffff) ^ (word << (28 - 4 * i) & ~0x7fffffff));
}

/* Words `first` to `first + n` of panel p, as floats or as pairs of bfloat16. */
INLINE void expand_as(const int type, const int unit, vector *out, const Matrix *m, long p, long first, long n,
                      Ahead ahead) {
    const words *in = (const words *)(m->panels + (p * m->depth + first) * WIDTH);
    const long span = m->groups == 1 ? m->depth : m->inputs / m->groups / per_word(type); /* words */
    for (long k = first, group = first / span; k < first + n; group++) {
        vector scale[2] = {0}, zero[2] = {(vector){0} + 8.f * (type == U4), (vector){0} + 8.f * (type == U4)};
        if (type != BF16 && group < m->groups) {
            Lanes room;
            const long at = (p * m->groups + group) * WIDTH;
            memcpy(scale, widen(room, m->scales, m->scale_type, at, WIDTH), sizeof scale);
            if (m->zeros) memcpy(zero, widen(room, m->zeros, I8, at, WIDTH), sizeof zero);
            for (int h = 0; type == FP4 && h < 2; h++) scale[h] /= ((const vector *)m->divisors)[2 * p + h];
        }
        for (const long end = MIN(first + n, (group + 1) * span); k < end; k++, in += 2) {
            fetch(&ahead);
            const words word[2] = {in[0], in[1]};
#define WEIGHT(i) weight_of(type, word[h], i, zero[h], scale[h])
            UNROLLED for (int i = 0; i < per_word(type); i += 1 << unit)
                UNROLLED for (int h = 0; h < 2; h++) *out++ = unit ? paired(WEIGHT(i), WEIGHT(i + 1)) : WEIGHT(i);
        }
    }
}

static void expand(long unit, Lanes *out, const Matrix *m, long p, long first, long n, Ahead ahead) {
#define CASE(t) case t: \
    if (HAS_PAIRS && unit == PAIRS) expand_as(t, PAIRS, (vector *)out, m, p, first, n, ahead); \
    else expand_as(t, FLOATS, (vector *)out, m, p, first, n, ahead); \
    break;
    switch (m->type) { CASE(BF16) CASE(I8) CASE(FP8) CASE(U4) CASE(FP4) }
#undef CASE
}

/* The sums of AMX's two lines of bytes, as floats in the first's place. */
static void join(Lanes *sums, float scale) {
    for (long j = 0; j < WIDTH; j++)
        sums[0][j] = (256.f * (int)(Float){sums[0][j]}.bits + (int)(Float){sums[1][j]}.bits) * scale;
}

/* `count` rows of the block, from `first` on, times one panel of an expert's. y starts at these rows. */
static void multiply(char *y, long type, const Rows *rows, long first, long count, const Matrix *m, long expert,
                     long panel_index) {
    const long p = expert * CEIL(m->outputs, WIDTH) + panel_index;
    const long column = panel_index * WIDTH, width = MIN(WIDTH, m->outputs - column);
    const long unit = rows->unit, each = AMX ? lines_for(unit) : 1, packed = per_word(m->type) >> unit;
    /* Expanding is one more pass over the weights, and fetches its share. */
    const long pace = CEIL(sizeof(Lanes), tiles_for(unit, each * count) + (packed > 1));
    Lanes sums[2 * BLOCK + 16], expanded[CHUNK], room, more;
    memset(sums, 0, each * count * sizeof *sums);
    for (long k = 0; k < rows->depth; k += CHUNK) {
        const long n = MIN(CHUNK, rows->depth - k);
        const float *panel = m->panels + (p * m->depth + k / packed) * WIDTH;
        Ahead ahead = {(const char *)panel + LEAD, pace};
        if (packed > 1) {
            expand(unit, expanded, m, p, k / packed, n / packed, ahead);
            panel = expanded[0], ahead = (Ahead){ahead.at + pace * (n / packed), CEIL(pace, packed)};
        }
        const Chunk *x = rows->lines + k / CHUNK * rows->height + first * lines_for(unit);
        add_tiles(unit, each * count, sums, x, panel, n, ahead);
    }
    const float *scales = unit == BYTES ? widen(room, m->scales, m->scale_type, p * WIDTH, WIDTH) : 0;
    const float *added = m->bias ? widen(more, m->bias, type, column, width) : 0;
    for (long r = 0; r < count; r++) {
        float *sum = sums[each * r];
        if (AMX && unit == BYTES) join(sums + each * r, rows->scales[first + r]);
        for (long j = 0; scales && j < WIDTH; j++) sum[j] *= scales[j];
        for (long j = 0; added && j < width; j++) sum[j] += added[j];
        if (width == WIDTH) narrow(y, type, r * m->outputs + column, sum, WIDTH);
        else narrow(y, type, r * m->outputs + column, sum, width);
    }
}

/* The rows from bounds[g] to bounds[g + 1] go through matrix experts[g] of the stack. Row i is x[sources[i]], or
 * without `sources` x[i]. x, y and the bias are of `type`. Gives 1 if memory ran out. */
int grouped(long threads, char *y, const char *x, long type, const Matrix *m, const long *sources, const long *experts,
            const long *bounds, long groups) {
    const long panels = CEIL(m->outputs, WIDTH), size = size_of(type);
    Rows rows;
    rows.unit = HAS_BYTES && m->may_round ? BYTES : HAS_PAIRS && type == BF16 && m->type != F32 ? PAIRS : FLOATS;
    rows.depth = m->depth * per_word(m->type) >> rows.unit;
    rows.height = MIN(BLOCK, bounds[groups]) * lines_for(rows.unit);
    char *memory = malloc((CEIL(rows.depth, CHUNK) * rows.height + 16) * sizeof(Chunk) + 64); /* AMX reads on */
    if (!memory) return 1;
    rows.lines = (Chunk *)(memory + -(size_t)memory % 64);
    struct { long count; } __attribute__((aligned(64))) taken[threads];

#pragma omp parallel num_threads(threads)
    {
        const long team = omp_get_num_threads(), me = omp_get_thread_num();
        if (rows.unit != FLOATS) claim_tiles();
        /* A block is as many whole groups as fit, or an even part of one. */
        for (long g = 0, first = 0, last, end; first < bounds[groups]; first = end, g = last - (end < bounds[last])) {
            for (last = g + 1; last < groups && bounds[last + 1] - first <= BLOCK;) last++;
            end = first + CEIL(bounds[last] - first, MAX(1, CEIL(bounds[last] - first, BLOCK)));
            if (first) {
#pragma omp barrier
            }
            taken[me].count = 0;
#pragma omp for
            for (long i = first; i < end; i++)
                take(&rows, i - first, x + (sources ? sources[i] : i) * m->inputs * size, type, m->inputs);
            /* A thread streams through its own run of panels. Cores differ in speed, so it then helps the others. */
            for (long turn = 0, tasks = (last - g) * panels; turn < team; turn++)
                for (long owner = (me + turn) % team, task;;) {
                    task = tasks * owner / team + __atomic_fetch_add(&taken[owner].count, 1, __ATOMIC_RELAXED);
                    if (task >= tasks * (owner + 1) / team) break;
                    const long group = g + task / panels;
                    const long from = MAX(first, bounds[group]), to = MIN(end, bounds[group + 1]);
                    if (from < to)
                        multiply(y + from * m->outputs * size, type, &rows, from - first, to - from, m,
                                 experts[group], task % panels);
                }
        }
        if (rows.unit != FLOATS) release_tiles();
    }
    free(memory);
    return 0;
}

int linear(long threads, char *y, const char *x, long type, const Matrix *m, long rows) {
    return grouped(threads, y, x, type, m, 0, (long[]){0}, (long[]){0, rows}, 1);
}
