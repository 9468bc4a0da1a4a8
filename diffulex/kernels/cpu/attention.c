/* Paged attention with a running softmax.
 *
 * The lanes of a vector hold queries: WIDTH (row, head) pairs of one request that share a K/V head. So both products
 * are ordinary tiles, keys and values are read where they lie, and the softmax never sums across a vector.
 */

#include "tile.h"

#define EACH_LANE _Pragma("omp simd") for (int j = 0; j < WIDTH; j++)

enum { KEYS = 16 * ROWS }; /* At a time. Chunks start at its multiples, so a row's sums don't depend on its tile. */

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

/* The rows of `out` are those that `rows` names, and lane c is head c % group of the row c / group among them.
 * Each of `tiles` is a request, a first lane and a count. A row reads the keys from `floors` to `see`,
 * except its entry in `hidden`, if there is that. */
void attend(long threads, float *out, const float *queries, const float *layer, const long *page_table,
            const long *rows, const long *floors, const long *see, const long *hidden, const long (*tiles)[3],
            long count, long heads, long kv_heads, long dim, long capacity, long table_width, long page_size,
            float scale) {
    const long group = heads / kv_heads;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long kv = 0; kv < kv_heads; kv++)
        for (long t = 0; t < count; t++) {
            const long *pages = page_table + tiles[t][0] * table_width, first = tiles[t][1], lanes = tiles[t][2];
            const float *keys = layer + kv * capacity * dim, *values = keys + kv_heads * capacity * dim;
            Lanes q[dim], mixed[dim], scores[KEYS], top, total, fade;
            int from[WIDTH], to[WIDTH];
            long places[KEYS];
            long low = __LONG_MAX__, high = 0, shared_low = 0, shared_high = __LONG_MAX__; /* of any lane, and of all */

            for (long j = 0; j < WIDTH; j++) {
                const long lane = first + MIN(j, lanes - 1), row = rows[lane / group]; /* spare lanes repeat the last */
                const float *query = queries + (row * heads + kv * group + lane % group) * dim;
                for (long d = 0; d < dim; d++) q[d][j] = query[d] * scale;
                from[j] = floors[row], to[j] = see[row], top[j] = -__FLT_MAX__, total[j] = 0;
                low = MIN(low, from[j]), shared_low = MAX(shared_low, from[j]);
                high = MAX(high, to[j]), shared_high = MIN(shared_high, to[j]);
            }
            __builtin_memset(mixed, 0, sizeof mixed);

            for (long start = low, n; start < high; start += n) {
                n = MIN(high - start, KEYS - start % KEYS);
                for (long k = 0, page = start / page_size, offset = start % page_size; k < n; k++, offset++) {
                    if (offset == page_size) page++, offset = 0;
                    places[k] = (pages[page] * page_size + offset) * dim;
                }
                score(scores, q, keys, values, places, n, dim);
                if (start < shared_low || start + n > shared_high)
                    for (int k = 0, key = start; k < n; k++, key++)
                        EACH_LANE scores[k][j] = (key >= from[j]) & (key < to[j]) ? scores[k][j] : -__builtin_inff();
                for (long j = 0; hidden && j < WIDTH; j++) {
                    const long key = hidden[rows[(first + MIN(j, lanes - 1)) / group]] - start;
                    if (key >= 0 && key < n) scores[key][j] = -__builtin_inff();
                }
                weigh(scores, top, total, fade, n);
                mix(mixed, fade, scores, keys, values, places, n, dim);
            }

            for (long j = 0, lane = first; j < lanes; j++, lane++) {
                float *result = out + (lane / group * heads + kv * group + lane % group) * dim;
                const float factor = 1 / total[j];
                for (long d = 0; d < dim; d++) result[d] = mixed[d][j] * factor;
            }
        }
}
