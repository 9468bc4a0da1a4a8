/* The kernels that a layer is made of, and the records that Python packs for them. `type` is the activations'. */

#pragma once

/* A row has `depth` words, padding included, and `groups` scales. ../formats.py describes the
 * planes, and those that a format lacks are null. */
typedef struct {
    long type, scale_type, inputs, outputs, depth, groups, may_round;
    const float *panels;
    const void *scales, *zeros;
    const float *divisors;
    const char *bias;
} Matrix;

/* As in ../batch.py. It has `count` rows, and `rows` names `wanted` of them. */
typedef struct {
    const long *slots, *see, *anchors, *hidden, *starts, *page_table, *mixed, *rows;
    long count, wanted, table_width, page_size;
} Batch;

/* One layer of the pool: [2][kv_heads][capacity][dim] of `type`, or of int8 if there are `scales`. No window is 0. */
typedef struct {
    void *layer;
    float *scales;
    long capacity, heads, kv_heads, dim, window;
    double scale;
} Cache;

/* What happens to a head before it is stored. Without q_weight nothing is normalised. */
typedef struct {
    const void *q_weight, *k_weight;
    long norm_values;
    double eps;
    const float *cos, *sin;
    long pairs;
} Turn;

/* It gives 1 if memory ran out. */
int linear(long threads, char *y, const char *x, long type, const Matrix *m, long rows);
void add_norm(long threads, void *out, void *x, const void *residual, const void *weight, long type, long rows,
              long width, float eps);
void act_mul(long threads, void *out, const void *gate_up, long type, long rows, long width, float linear, float cubic);
void store(long threads, void *queries, const void *qkv, long type, long given, const Batch *, const Cache *,
           const Turn *);
void attend(long threads, void *out, const void *queries, long type, long wanted_only, const Batch *, const Cache *);
