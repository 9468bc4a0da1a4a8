/* Whole dense layers in one call. They run the kernels that `Layer` would, and so give the same bits.
 *
 * Each product drives Python's code and data out of the caches, so a call from there costs several times what it
 * usually does. With few rows that came to a quarter of a step.
 */

#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "types.h"

typedef struct {
    Matrix qkv, out, gate_up, down;
    const void *attention_gains, *mlp_gains;
    double attention_eps, mlp_eps, linear, cubic;
    Turn turn;
    Cache cache;
} Layer;

/* The residual stream is `in` before and out + residual afterwards. With `to_the_end` the last layer keeps only the
 * wanted rows. Gives 1 if memory ran out. */
int layers(long threads, char *out, char *residual, const char *in, long type, const Batch *batch, const Layer *all,
           long count, long to_the_end) {
    const long hidden = all->qkv.inputs, row_size = hidden * size_of(type), most = MAX(batch->count, batch->wanted);
    long widest = hidden, rows = batch->count, failed = 0;
    for (const Layer *l = all; l < all + count; l++) widest = MAX(widest, MAX(l->qkv.outputs, l->gate_up.outputs));
    const long narrow = CEIL(most * row_size, 64) * 64, wide = CEIL(most * widest * size_of(type), 64) * 64;
    char *memory = malloc(2 * (narrow + wide) + 64);
    if (!memory) return 1;
    char *x = memory + -(size_t)memory % 64, *stream = x + narrow, *a = stream + narrow, *b = a + wide;
    memcpy(x, in, rows * row_size);

    for (const Layer *l = all; l < all + count; l++) {
        const long last = l == all + count - 1, wanted_only = last && to_the_end;
        add_norm(threads, a, x, l == all ? 0 : stream, l->attention_gains, type, rows, hidden, l->attention_eps);
        failed |= linear(threads, b, a, type, &l->qkv, rows);
        store(threads, a, b, type, l->qkv.outputs / l->cache.dim, batch, &l->cache, &l->turn);
        attend(threads, b, a, type, wanted_only, batch, &l->cache);
        if (wanted_only) {
            rows = batch->wanted;
            for (long r = 0; r < rows; r++) memcpy(stream + r * row_size, x + batch->rows[r] * row_size, row_size);
            x = stream;
        }
        if (last) stream = residual;
        failed |= linear(threads, stream, b, type, &l->out, rows);
        add_norm(threads, a, stream, x, l->mlp_gains, type, rows, hidden, l->mlp_eps);
        failed |= linear(threads, b, a, type, &l->gate_up, rows);
        act_mul(threads, a, b, type, rows, l->down.inputs, l->linear, l->cubic);
        failed |= linear(threads, last ? out : x, a, type, &l->down, rows);
    }
    free(memory);
    return failed;
}
