/* The ops that take one row at a time. ../ops.py says what each computes. Activations and gains are of `type`. */

#include "kernels.h"
#include "types.h"

enum { WORTH_THREADS = 1 << 13 }; /* Elements. */

/* Without a weight it is 1. `out` may be `x`. */
INLINE void normalise(float *out, const float *x, const float *weight, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long j = 0; j < width; j++) squares += x[j] * x[j];
    const float factor = 1 / __builtin_sqrtf(squares / width + eps);
    for (long j = 0; j < width; j++) out[j] = weight ? x[j] * factor * weight[j] : x[j] * factor;
}

/* The residual, if any, is added to x in place. */
void add_norm(long threads, void *out, void *x, const void *residual, const void *weight, long type, long rows,
              long width, float eps) {
    float gains_room[width];
    const float *gains = weight ? widen(gains_room, weight, type, 0, width) : 0;
#pragma omp parallel for num_threads(threads) if (rows * width >= WORTH_THREADS)
    for (long at = 0; at < rows * width; at += width) {
        float room[width], more[width], *row = (float *)widen(room, x, type, at, width);
        if (residual) {
            const float *added = widen(more, residual, type, at, width);
            for (long j = 0; j < width; j++) row[j] += added[j];
            narrow(x, type, at, row, width);
        }
        float *normed = draft(more, out, type, at);
        normalise(normed, row, gains, width, eps);
        narrow(out, type, at, normed, width);
    }
}

/* Both activations are x * sigmoid(x * (linear + cubic * x^2)). */
void act_mul(long threads, void *out, const void *gate_up, long type, long rows, long width, float linear,
             float cubic) {
    enum { PIECE = 512 };
#pragma omp parallel for collapse(2) num_threads(threads) if (rows * width >= WORTH_THREADS)
    for (long row = 0; row < rows; row++)
        for (long at = 0; at < width; at += PIECE) {
            const long n = MIN(PIECE, width - at);
            float rooms[3][PIECE], *result = draft(rooms[2], out, type, row * width + at);
            const float *gate = widen(rooms[0], gate_up, type, 2 * row * width + at, n);
            const float *up = widen(rooms[1], gate_up, type, (2 * row + 1) * width + at, n);
#pragma omp simd
            for (long j = 0; j < n; j++) {
                const float x = gate[j], small = exp_of(-__builtin_fabsf(x * (linear + cubic * x * x)));
                result[j] = x * (x < 0 ? small : 1) / (1 + small) * up[j];
            }
            narrow(out, type, row * width + at, result, n);
        }
}

/* `given` counts the heads in a row of qkv. Rows that store nothing share the scratch page, where any may win. */
void store(long threads, void *queries, const void *qkv, long type, long given, const Batch *batch, const Cache *cache,
           const Turn *turn) {
    const long heads = cache->heads, kv_heads = cache->kv_heads, first_value = heads + kv_heads;
    const long rows = batch->count, dim = cache->dim, pairs = turn->pairs;
    float rooms[2][dim];
    const float *q_gains = turn->q_weight ? widen(rooms[0], turn->q_weight, type, 0, dim) : 0;
    const float *k_gains = turn->k_weight ? widen(rooms[1], turn->k_weight, type, 0, dim) : 0;
#pragma omp parallel for num_threads(threads) if (rows * given * dim >= WORTH_THREADS)
    for (long row = 0; row < rows; row++)
        for (long h = 0; h < first_value + kv_heads; h++) {
            float room[dim], out[dim];
            const float *in = widen(room, qkv, type, (row * given + (h < given ? h : h - kv_heads)) * dim, dim);
            if (turn->q_weight && (h < first_value || turn->norm_values))
                normalise(out, in, h < heads ? q_gains : h < first_value ? k_gains : 0, dim, turn->eps);
            else
                __builtin_memcpy(out, in, sizeof out);
            const float *c = turn->cos + 2 * pairs * row, *s = turn->sin + 2 * pairs * row + pairs;
#pragma omp simd
            for (long j = 0; j < (h < first_value ? pairs : 0); j++) {
                const float a = out[j], b = out[j + pairs];
                out[j] = a * c[j] - b * s[j], out[j + pairs] = b * c[j] + a * s[j];
            }
            const long place = h < heads ? row * heads + h : (h - heads) * cache->capacity + batch->slots[row];
            if (h < heads || !cache->scales) {
                narrow(h < heads ? queries : cache->layer, type, place * dim, out, dim);
                continue;
            }
            narrow(room, type, 0, out, dim); /* ../pool.py quantises what a plain pool would hold. */
            in = widen(out, room, type, 0, dim);
            const float scale = cache->scales[place] = peak_of(in, dim) / 127, step = scale ? scale : 1;
            for (long j = 0; j < dim; j++) ((signed char *)cache->layer)[place * dim + j] = rounded(in[j] / step);
        }
}
