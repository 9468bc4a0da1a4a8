/* Paged attention with a running softmax.
 *
 * The lanes of a vector hold queries: WIDTH (row, head) pairs of one request that share a K/V head. So both products
 * are ordinary tiles, keys and values are read where they lie, and the softmax never sums across a vector.
 */

#include "kernels.h"
#include "types.h"

#define EACH_LANE _Pragma("omp simd") for (int j = 0; j < WIDTH; j++)

enum { ROWS = 6 };         /* Twelve sums, two vectors of queries and a broadcast fill AVX2's sixteen registers. */
enum { KEYS = 16 * ROWS }; /* At a time. Chunks start at its multiples, so a row's sums don't depend on its tile. */

/* sums[r][j] = the sum over k below n of x[rows[r] + steps[k]] * panel[k][j].
 * Without `steps` that is k itself. Meanwhile the memory from `ahead` on is fetched, `pace` bytes a step. */
INLINE void tile_of(const int height, Lanes *sums, const float *x, const long *rows, const long *steps, long n,
                    const float *panel, const char *ahead, long pace) {
    vector left[ROWS], right[ROWS];
    const float *row[ROWS];
    UNROLLED for (int r = 0; r < height; r++) left[r] = right[r] = (vector){0}, row[r] = x + rows[r];
#pragma GCC unroll 4
    for (long k = 0; k < n; k++, panel += WIDTH) {
        const vector a = *(const vector *)panel, b = *(const vector *)(panel + LANES);
        const long step = steps ? steps[k] : k;
        __builtin_prefetch(ahead + k * pace, 0, 2);
        UNROLLED for (int r = 0; r < height; r++) left[r] += a * row[r][step], right[r] += b * row[r][step];
    }
    UNROLLED for (int r = 0; r < height; r++) *(vector *)sums[r] = left[r], *(vector *)(sums[r] + LANES) = right[r];
}

/* Only a constant height keeps the sums in registers. */
INLINE void tile(long height, Lanes *sums, const float *x, const long *rows, const long *steps, long n,
                 const float *panel, const char *ahead, long pace) {
#define CASE(h) case h: tile_of(h, sums, x, rows, steps, n, panel, ahead, pace); break;
    switch (height) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
}

/* The next tile's share of the rows that are left. A short last tile would wait on its own sums. */
INLINE long next_height(long left) { return left >= 2 * ROWS ? ROWS : left > ROWS ? (left + 1) / 2 : left; }

/* The pool's rows at `places` as floats, side by side. An int8 pool has `scales`. */
static void gather(float *out, const void *layer, const float *scales, long type, long first, const long *places,
                   long n, long dim) {
    for (long k = 0; k < n; k++, out += dim) {
        const long at = first + places[k];
        for (long j = 0; j < dim; j += 32) __builtin_prefetch(layer + (at + 8 * dim + j) * size_of(scales ? I8 : type));
        widen(out, layer, scales ? I8 : type, at, dim);
        const float scale = scales ? scales[at / dim] : 1;
        for (long j = 0; scales && j < dim; j++) out[j] *= scale;
    }
}

/* The scores of the n keys at `places`. Their values are fetched meanwhile. */
static void score(Lanes *scores, const Lanes *q, const float *keys, const float *values, const long *places, long n,
                  long dim) {
    for (long k = 0, height; k < n; k += height) {
        height = next_height(n - k);
        tile(height, scores + k, keys, places + k, 0, dim, q[0], (const char *)(values + places[k]), 4 * ROWS);
    }
}

/* Turns scores into weights below the new `top`. Gives in `fade` what the earlier weights must be multiplied by. */
static void weigh(Lanes *restrict scores, float *restrict top, float *restrict total, float *restrict fade, long n) {
    EACH_LANE fade[j] = top[j];
    for (long k = 0; k < n; k++) EACH_LANE top[j] = MAX(scores[k][j], top[j]);
    EACH_LANE total[j] *= fade[j] = exp_of(fade[j] - top[j]);
    for (long k = 0; k < n; k++) EACH_LANE total[j] += scores[k][j] = exp_of(scores[k][j] - top[j]);
}

/* Fades `mixed`, and adds the weighted values. Meanwhile it fetches the next slots' keys, which usually come next. */
static void mix(Lanes *mixed, const float *fade, const Lanes *weights, const float *keys, const float *values,
                const long *places, long n, long dim) {
    static const long neighbours[ROWS] = {0, 1, 2, 3, 4, 5};
    const float *next = keys + places[n - 1] + dim;
    for (long d = 0, height; d < dim; d += height) {
        Lanes sums[ROWS];
        height = next_height(dim - d);
        tile(height, sums, values + d, neighbours, places, n, weights[0], (const char *)(next + d * n), 4 * ROWS);
        for (long r = 0; r < height; r++) EACH_LANE mixed[d + r][j] = mixed[d + r][j] * fade[j] + sums[r][j];
    }
}

/* The row behind a lane. Lane c is head c % group of row c / group of the output. */
#define ROW(lane) (wanted_only ? batch->rows[(lane) / group] : (lane) / group)

/* Lanes that attend together: some of one request's. */
typedef struct { int owner, first, lanes; } Tile;

void attend(long threads, void *out, const void *queries, long type, long wanted_only, const Batch *batch,
            const Cache *cache) {
    const long heads = cache->heads, kv_heads = cache->kv_heads, group = heads / kv_heads, dim = cache->dim;
    const long capacity = cache->capacity, page_size = batch->page_size, *hidden = batch->hidden, *listed = batch->mixed;
    const long rows = wanted_only ? batch->wanted : batch->count;
    const float *scales = cache->scales, scale = cache->scale;
    const void *layer = cache->layer;
    Tile tiles[1 + rows * CEIL(group, WIDTH)];
    long count = 0;
    for (int lane = 0, end, owner = 0; lane < rows * group; lane = end) {
        while (ROW(lane) >= batch->starts[owner + 1]) owner++;
        while (ROW(lane) < batch->starts[owner]) owner--;
        for (end = lane; end < rows * group && ROW(end) >= batch->starts[owner] && ROW(end) < batch->starts[owner + 1];)
            end += group;
        for (; lane < end; lane += WIDTH) tiles[count++] = (Tile){owner, lane, MIN(WIDTH, end - lane)};
    }
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long kv = 0; kv < kv_heads; kv++)
        for (long t = 0; t < count; t++) {
            const long *pages = batch->page_table + tiles[t].owner * batch->table_width;
            const long first = tiles[t].first, lanes = tiles[t].lanes;
            const long first_key = kv * capacity * dim, first_value = first_key + kv_heads * capacity * dim;
            const int in_place = type == F32 && !scales;
            float room[dim], gathered[2][in_place ? 1 : KEYS * dim] __attribute__((aligned(64)));
            const float *keys = in_place ? (const float *)layer + first_key : gathered[0];
            const float *values = in_place ? (const float *)layer + first_value : gathered[1];
            Lanes q[dim], mixed[dim], scores[KEYS], top, total, fade;
            int from[WIDTH], to[WIDTH];
            long places[KEYS];
            long low = __LONG_MAX__, high = 0, shared_low = 0, shared_high = __LONG_MAX__; /* of any lane, and of all */

            for (long j = 0; j < WIDTH; j++) {
                const long lane = first + MIN(j, lanes - 1), row = ROW(lane); /* spare lanes repeat the last */
                const float *query = widen(room, queries, type, (row * heads + kv * group + lane % group) * dim, dim);
                for (long d = 0; d < dim; d++) q[d][j] = query[d] * scale;
                to[j] = batch->see[row], top[j] = -__FLT_MAX__, total[j] = 0;
                from[j] = cache->window ? MAX(0, MIN(batch->anchors[row] - cache->window + 1, to[j] - 1)) : 0;
                low = MIN(low, from[j]), shared_low = MAX(shared_low, from[j]);
                high = MAX(high, to[j]), shared_high = MIN(shared_high, to[j]);
            }
            __builtin_memset(mixed, 0, sizeof mixed);

            for (long start = low, n; start < high; start += n) {
                n = MIN(high - start, KEYS - start % KEYS);
                for (long k = 0, page = start / page_size, offset = start % page_size; k < n; k++, offset++) {
                    if (offset == page_size) page++, offset = 0;
                    const long entry = pages[page];
                    places[k] = (entry < 0 ? listed[~entry * page_size + offset] : entry * page_size + offset) * dim;
                }
                if (!in_place) {
                    gather(gathered[0], layer, scales, type, first_key, places, n, dim);
                    gather(gathered[1], layer, scales, type, first_value, places, n, dim);
                    for (long k = 0; k < n; k++) places[k] = k * dim;
                }
                score(scores, q, keys, values, places, n, dim);
                if (start < shared_low || start + n > shared_high)
                    for (int k = 0, key = start; k < n; k++, key++)
                        EACH_LANE scores[k][j] = (key >= from[j]) & (key < to[j]) ? scores[k][j] : -__builtin_inff();
                for (long j = 0; hidden && j < WIDTH; j++) {
                    const long key = hidden[ROW(first + MIN(j, lanes - 1))] - start;
                    if (key >= 0 && key < n) scores[key][j] = -__builtin_inff();
                }
                weigh(scores, top, total, fade, n);
                mix(mixed, fade, scores, keys, values, places, n, dim);
            }

            for (long j = 0, lane = first; j < lanes; j++, lane++) {
                const float factor = 1 / total[j];
                for (long d = 0; d < dim; d++) room[d] = mixed[d][j] * factor;
                narrow(out, type, (lane / group * heads + kv * group + lane % group) * dim, room, dim);
            }
        }
}
