/* The fused sampler. ../ops.py says what it computes, and ../../sampling.py what the settings and results mean.
 *
 * One thread takes a whole row, which stays in its cache from pass to pass. A pass widens CHUNK logits at a time, so
 * there is no copy of the row, and its sums have one order.
 */

#include "tile.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define EACH_CHUNK(row) for (int first = 0, size; (size = load(x, row, first)); first += CHUNK)
#define EACH for (int j = 0; j < size; j++)

enum { CHUNK = 256, DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
enum { LOGITS_FLOAT32, LOGITS_BFLOAT16, LOGITS_FLOAT16 };
enum { UNTEMPERED, TEMPERED, FILTERED };

typedef struct {
    float temperature, top_p;
    int top_k, top_p_first, distribution, banned, seed_low, seed_high, margin, entropy, drawn, best, probs, position,
        scored;
} Settings;

typedef struct { float id, probability, logprob; } Best;

typedef struct {
    float token, confidence, argmax, margin, entropy, logprob, drawn_logprob, drawn_entropy;
    Best best[];
} Results;

typedef struct { void *logits; long format, tokens, banned; } Row;

/* A logit x from `floor` up weighs exp((x - top) * scale), and the others nothing. */
typedef struct { float top, scale, floor; } Weighing;

typedef struct { float total, entropy, count; } Sums;

typedef float Chunk[CHUNK] __attribute__((aligned(64)));

INLINE unsigned word_of(float x) { return (union { float value; unsigned word; }){x}.word; }
INLINE float real_of(unsigned word) { return (union { unsigned word; float value; }){word}.value; }

/* Keys are in the order of the floats. Adding zero turns -0 into 0. */
INLINE unsigned key_of(float x) { return word_of(x + 0.f) ^ ((int)word_of(x + 0.f) >> 31 | 1u << 31); }
INLINE float logit_of(unsigned key) { return real_of(key >> 31 ? key ^ 1u << 31 : ~key); }

INLINE float widen_half(unsigned half) {
    const unsigned rest = half & 0x7FFF, rebiased = (rest << 13) + (rest < 0x7C00 ? 112 << 23 : 224 << 23);
    return real_of((rest < 0x400 ? word_of((int)rest * 0x1p-24f) : rebiased) | (half & 0x8000) << 16);
}

/* Drops low bits, rounding to the nearest and then to even. */
INLINE unsigned shortened(unsigned word, int bits) {
    return (word + (1 << (bits - 1)) - 1 + (word >> bits & 1)) >> bits;
}

/* For a probability. Adding 0.5 leaves a subnormal's digits in the low bits. */
INLINE unsigned narrow_half(float p) {
    return p < 0x1p-14f ? word_of(p + 0.5f) - word_of(0.5f) : shortened(word_of(p) - (112 << 23), 13);
}

/* The logits from id `first` on. Gives how many: whole vectors, in which those that aren't candidates are -inf. */
static int load(float *restrict x, const Row *row, long first) {
    const long n = MAX(MIN(CHUNK, row->tokens - first), 0), size = (n + WIDTH - 1) / WIDTH * WIDTH;
    const float *wide = row->logits;
    const unsigned short *narrow = row->logits;
    if (row->format == LOGITS_FLOAT32)
        for (long j = 0; j < n; j++) x[j] = wide[first + j];
    else if (row->format == LOGITS_BFLOAT16)
        for (long j = 0; j < n; j++) x[j] = real_of((unsigned)narrow[first + j] << 16);
    else
        for (long j = 0; j < n; j++) x[j] = widen_half(narrow[first + j]);
    for (long j = n; j < size; j++) x[j] = -INFINITY;
    if (row->banned >= first && row->banned < first + n) x[row->banned - first] = -INFINITY;
    return size;
}

static float logit_at(const Row *row, long id) {
    Chunk x;
    load(x, &(Row){row->logits, row->format, id + 1, row->banned}, id);
    return x[0];
}

INLINE float weight_of(float x, Weighing by) { return x < by.floor ? 0 : exp_of((x - by.top) * by.scale); }

/* By keys, whose maximum vectorises where that of floats doesn't. */
INLINE float highest(const float *x, int size) {
    unsigned key = 0;
    EACH key = MAX(key, key_of(x[j]));
    return logit_of(key);
}

static long argmax(const Row *row) {
    Chunk x;
    float top = -INFINITY;
    long id = 0;
    EACH_CHUNK(row) if (highest(x, size) > top) top = highest(x, size), id = first;
    load(x, row, id);
    for (long j = 0; j < MIN(CHUNK, row->tokens - id); j++)
        if (x[j] == top) return id + j;
    return 0;
}

/* A NaN, or inf - inf, lands in the total. `count` is of the logits from the floor up. */
static Sums sums_of(const Row *row, Weighing by) {
    Chunk x;
    double totals[WIDTH] = {0}, moments[WIDTH] = {0}, total = 0, moment = 0;
    int count = 0;
    EACH_CHUNK(row) {
        Lanes weights = {0}, products = {0};
        for (int at = 0; at < size; at += WIDTH)
#pragma omp simd
            for (int j = 0; j < WIDTH; j++) {
                const float weight = weight_of(x[at + j], by);
                weights[j] += weight, products[j] += weight > 0 ? weight * ((x[at + j] - by.top) * by.scale) : 0;
            }
        for (int j = 0; j < WIDTH; j++) totals[j] += weights[j], moments[j] += products[j];
        EACH count += x[j] >= by.floor;
    }
    for (int j = 0; j < WIDTH; j++) total += totals[j], moment += moments[j];
    return (Sums){total, __builtin_log(total) - moment / total, count};
}

/* The highest logit that outweighs `limit` together with those above it. Without `by`, each weighs 1.
 * It is a radix selection: each pass sorts the weight of the keys that are still in question by their next digit. */
static float boundary(const Row *row, const Weighing *by, double limit) {
    Chunk x, weights;
    unsigned found = 0, known = 0, digits[CHUNK];
    double above = 0;
    const int last = row->format == LOGITS_FLOAT32 ? 0 : 10; /* The keys of narrow floats differ above this bit. */
    for (int shift = 32 - DIGIT_BITS;; shift = MAX(shift - DIGIT_BITS, 0)) {
        double bins[DIGITS] = {0};
        EACH_CHUNK(row) {
            int any = 0;
            EACH {
                const unsigned key = key_of(x[j]);
                const int open = (key & known) == found;
                any |= open, digits[j] = open ? (key & ~known) >> shift : j, weights[j] = open;
            }
            if (!any) continue;
            if (by) EACH weights[j] *= weight_of(x[j], *by);
            EACH bins[digits[j]] += weights[j];
        }
        int digit = DIGITS - 1;
        while (digit && above + bins[digit] <= limit) above += bins[digit--];
        found |= (unsigned)digit << shift, known = ~0u << shift;
        if (shift == last) break;
    }
    if (!(found >> 31)) found |= ~known; /* A negative float's trailing zeros are ones in its key. */
    return logit_of(MAX(found, key_of(-INFINITY)));
}

/* The lowest logit that the filters keep. `total` is what the whole row weighs. */
static float floor_of(const Row *row, const Settings *s, Weighing by, float total) {
    const float floor = s->top_k ? boundary(row, 0, s->top_k - 1) : -INFINITY;
    if (s->top_p >= 1) return floor;
    if (s->top_k && !s->top_p_first) {
        /* Top-p then shares out the weight of exactly k tokens, however many tie with the last. */
        const Sums above = sums_of(row, (Weighing){by.top, by.scale, logit_of(key_of(floor) + 1)});
        total = above.total + (s->top_k - above.count) * weight_of(floor, by);
    }
    const float crossing = boundary(row, &by, (double)s->top_p * total);
    return MAX(floor, crossing);
}

INLINE unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return x ^ x >> 15;
}

/* 23 random bits. The uniform number u is (bits + 0.5) / 2^23. */
INLINE int noise(unsigned id, unsigned low, unsigned high) {
    return mix((mix(id + 1) ^ low) * 0x2C1B3C6D + high) & 0x7FFFFF;
}

static float gumbel(int bits) { return -__builtin_logf(-__builtin_logf((bits + 0.5f) * 0x1p-23f)); }

/* Gumbel-max, which takes logarithms only for the few ids whose bound reaches the best score so far. */
static long draw(const Row *row, const Settings *s, Weighing by, long token) {
    Chunk x, bounds;
    const unsigned salt = mix(s->position + 1u), low = mix(s->seed_low ^ salt), high = mix(s->seed_high + salt);
    float best = gumbel(noise(token, low, high));
    EACH_CHUNK(row) {
        int any = 0;
        EACH {
            /* The noise is at most -ln(1 - u), and a float's word, read as a number, is at most its log2. */
            const int word = word_of(0x7FFFFF - noise(first + j, low, high) + 0.5f);
            const float most = 0.6931472f * (150.01f - word * 0x1p-23f);
            bounds[j] = x[j] < by.floor ? -INFINITY : (x[j] - by.top) * by.scale + most;
            any |= bounds[j] >= best;
        }
        if (any) EACH if (bounds[j] >= best) {
            const float score = gumbel(noise(first + j, low, high)) + (x[j] - by.top) / s->temperature;
            if (score > best || (score == best && first + j < token)) best = score, token = first + j;
        }
    }
    return token;
}

/* Keeps the `count` best in order, with each one's logit where its log-probability will go. */
static void list_best(Best *best, long count, const Row *row) {
    Chunk x;
    long held = 0;
    EACH_CHUNK(row) {
        if (held == count && highest(x, size) <= best[count - 1].logprob) continue;
        for (long j = 0; j < MIN(CHUNK, row->tokens - first); j++) {
            if (held == count && x[j] <= best[count - 1].logprob) continue;
            long place = held < count ? held++ : count - 1;
            for (; place && best[place - 1].logprob < x[j]; place--) best[place] = best[place - 1];
            best[place] = (Best){first + j, 0, x[j]};
        }
    }
}

static void write_probs(const Row *row, long width, Weighing by, float total) {
    Chunk x;
    float *wide = row->logits;
    unsigned short *narrow = row->logits;
    EACH_CHUNK(row) {
        const long n = MIN(CHUNK, row->tokens - first);
        EACH x[j] = weight_of(x[j], by) / total;
        if (row->format == LOGITS_FLOAT32)
            __builtin_memcpy(wide + first, x, n * sizeof *x);
        else if (row->format == LOGITS_BFLOAT16)
            for (long j = 0; j < n; j++) narrow[first + j] = shortened(word_of(x[j]), 16);
        else
            for (long j = 0; j < n; j++) narrow[first + j] = narrow_half(x[j]);
    }
    const long size = row->format == LOGITS_FLOAT32 ? sizeof *wide : sizeof *narrow;
    __builtin_memset((char *)row->logits + row->tokens * size, 0, (width - row->tokens) * size);
}

static float raw_logprob(const Row *raw, long id) {
    if (id >= raw->tokens) return NAN;
    const float top = logit_at(raw, argmax(raw));
    return logit_at(raw, id) - top - __builtin_logf(sums_of(raw, (Weighing){top, 1, -INFINITY}).total);
}

static void sample_row(Results *out, const Row *row, const Settings *s, long width) {
    const float logprob = s->scored < 0 ? NAN : raw_logprob(&(Row){row->logits, row->format, width, -1}, s->scored);
    const long first = argmax(row);
    const Weighing tempered = {logit_at(row, first), s->temperature ? 1 / s->temperature : 1, -INFINITY};
    const Sums whole = sums_of(row, tempered);
    *out = (Results){first, NAN, first, NAN, NAN, logprob, NAN, whole.entropy};
    if (!(whole.total > 0)) {
        for (long i = 0; i < s->best; i++) out->best[i] = (Best){first, NAN, NAN};
        return;
    }

    const Weighing filtered = {tempered.top, tempered.scale, floor_of(row, s, tempered, whole.total)};
    const long token = s->temperature ? draw(row, s, filtered, first) : first;
    const float logit = logit_at(row, token), log_total = __builtin_logf(whole.total);

    Weighing read = s->distribution == FILTERED ? filtered : tempered;
    if (s->distribution == UNTEMPERED) read.scale = 1;
    const Sums sums = read.scale == tempered.scale && read.floor == -INFINITY ? whole : sums_of(row, read);
    out->token = token, out->confidence = weight_of(logit, read) / sums.total, out->entropy = sums.entropy;
    out->drawn_logprob = (logit - tempered.top) * tempered.scale - log_total;
    if (s->margin) {
        Best two[2] = {[1].logprob = -INFINITY};
        list_best(two, 2, row);
        out->margin = (1 - weight_of(two[1].logprob, read)) / sums.total;
    }
    if (s->best) list_best(out->best, s->best, row);
    for (Best *best = out->best; best < out->best + s->best; best++) {
        best->probability = weight_of(best->logprob, read) / sums.total;
        best->logprob = (best->logprob - tempered.top) * tempered.scale - log_total;
    }
    if (s->probs) write_probs(row, width, read, sums.total);
}

void sample(long threads, char *out, char *logits, const Settings *settings, long rows, long width, long tokens,
            long best, long format) {
    const long share = 1 + 4096 / MAX(width, 64); /* Rows that a thread takes at a time. */
#pragma omp parallel for schedule(dynamic, share) num_threads(threads) if (rows > share)
    for (long at = 0; at < rows; at++) {
        Settings own = settings[at];
        own.best = MIN(own.best, best);
        const Row row = {logits + at * width * (format == LOGITS_FLOAT32 ? 4 : 2), format, tokens, own.banned};
        sample_row((Results *)(out + at * (sizeof(Results) + best * sizeof(Best))), &row, &own, width);
    }
}
