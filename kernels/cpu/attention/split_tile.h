// The inner loops of attention: a few queries' scores, softmax and output over one split of the positions.
#pragma once

#include "attention/plan.h"
#include "matmul/float_tile.h"
#include "simd/vector_math.h"

// A page's keys, or 16 dimensions of its values, are a matrix of 16 columns. A tile takes a few of those side by side.
enum { PAGE_VECTORS = PAGE_TOKENS / LANES, TILE_MATRICES = ATTENTION_TILE_VECTORS / PAGE_VECTORS };
enum { TILE_SUMS = ATTENTION_TILE_ROWS * ATTENTION_TILE_VECTORS };

// One head of one row.
struct query {
    int first_visible, last_visible;  // positions
    int head;
    float *total, *out;
};

// One KV head's pages for a split. A page that no query sees is replaced by the nearest that one does.
struct split {
    int start;  // its first position
    uint8_t *keys[SPLIT_PAGES], *values[SPLIT_PAGES];
};

// The factor that turns a score into an exponent of 2: the scale over ln 2. With a cap, scores have already been
// scaled and put through tanh, so the factor is the cap over ln 2.
INLINE float softmax_log2_scale(const struct attend_op *op) { return (op->cap ? op->cap : op->scale) * 1.44269504f; }

// Caps a query's scores up to `end`, hides those that it does not see, and returns the largest.
INLINE float mask_scores(const struct attend_op *op, const struct query *query, float *scores, int start, int end) {
    for (int i = 0; op->cap && i < end; i += LANES)
        f_store(scores + i, f_tanh(f_mul(f_load(scores + i), f_all(op->scale / op->cap))));
    for (int i = 0; i < min_int(query->first_visible - start, end); i++) scores[i] = -INFINITY;
    for (int i = max_int(query->last_visible + 1 - start, 0); i < end; i++) scores[i] = -INFINITY;
    vfloat maxima = f_all(-INFINITY);
    for (int i = 0; i < end; i += LANES) maxima = f_max(f_load(scores + i), maxima);
    return f_largest(maxima);
}

// Turns each query's scores into softmax weights, and writes the largest score and the weights' sum to its partial.
NOT_INLINE void weigh_scores(int count, const struct attention_job *job, const struct query *queries,
                             float scores[][SPLIT_TOKENS], int start, int length, float *partials) {
    const int end = divide_up(length, PAGE_TOKENS) * PAGE_TOKENS;
    const int stride = job->partial_floats;
    const vfloat log2_scale = f_all(softmax_log2_scale(job->op));
    float *extras = partials + stride - PARTIAL_EXTRA;
    for (int q = 0; q < count; q++)
        extras[q * stride + PARTIAL_MAX] = mask_scores(job->op, &queries[q], scores[q], start, end);
    for (int q = 0; q < count; q++) {
        const vfloat max = f_all(extras[q * stride + PARTIAL_MAX]);
        vfloat sums[PAGE_VECTORS];
        clear_sums(sums, 1, PAGE_VECTORS);
        for (int i = 0; i < end; i += PAGE_TOKENS)
            UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
                float *chunk = scores[q] + i + v * LANES;
                const vfloat weights = f_exp2(f_mul(f_sub(f_load(chunk), max), log2_scale));
                f_store(chunk, weights);
                sums[v] = f_add(sums[v], weights);
            }
        extras[q * stride + PARTIAL_SUM] = f_sum_of(sums, PAGE_VECTORS);
    }
}

// Pages of K or V as the right-hand side of a float tile.
INLINE struct float_operand cache_operand(enum format format, int vectors, size_t ahead) {
    return (struct float_operand){format, PAGE_TOKENS, vectors, .ahead = ahead, PAGE_TOKENS * value_bytes(format)};
}

// The scores of the keys of TILE_MATRICES pages. `heads` is [count][MAX_HEAD_DIM].
INLINE void score_pages(enum format format, int count, vfloat *sums, const float *heads, int dim, uint8_t *const keys[],
                        size_t ahead) {
    clear_sums(sums, count, ATTENTION_TILE_VECTORS);
    if (format == F16) {
        struct float_operand f16_keys = cache_operand(F16, ATTENTION_TILE_VECTORS, ahead);
        UNROLL for (int m = 0; m < TILE_MATRICES; m++) f16_keys.matrices[m] = keys[m];
        float_tile(count, sums, heads, MAX_HEAD_DIM, f16_keys, dim);
        return;
    }
    for (int d = 0; d < dim; d += SCALE_DIMS) {
        struct float_operand bytes = cache_operand(Q8_0, ATTENTION_TILE_VECTORS, ahead);
        UNROLL for (int m = 0; m < TILE_MATRICES; m++) bytes.matrices[m] = keys[m] + d * PAGE_TOKENS;
        vfloat chunk[TILE_SUMS];
        clear_sums(chunk, count, ATTENTION_TILE_VECTORS);
        float_tile(count, chunk, heads + d, MAX_HEAD_DIM, bytes, min_int(SCALE_DIMS, dim - d));
        UNROLL for (int v = 0; v < ATTENTION_TILE_VECTORS; v++) {
            const vfloat scales = f_load_half(scales_of(keys[v / PAGE_VECTORS], dim, d) + v % PAGE_VECTORS * LANES);
            UNROLL for (int q = 0; q < count; q++) {
                const int i = q * ATTENTION_TILE_VECTORS + v;
                sums[i] = f_fma(chunk[i], scales, sums[i]);
            }
        }
    }
}

// Writes each query's scores for the split's first `length` positions, rounded up to a whole tile of pages.
INLINE void score_keys(enum format format, int count, const float *heads, int dim, const struct split *split,
                       int length, bool prefetches_values, float scores[][SPLIT_TOKENS]) {
    for (int p = 0; p * PAGE_TOKENS < length; p += TILE_MATRICES) {
        vfloat sums[TILE_SUMS];
        score_pages(format, count, sums, heads, dim, split->keys + p, prefetches_values ? kv_bytes(format, dim) : 0);
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < ATTENTION_TILE_VECTORS; v++)
                f_store(scores[q] + p * PAGE_TOKENS + v * LANES, sums[q * ATTENTION_TILE_VECTORS + v]);
    }
}

// The first dimension of a tile's matrix m, for a tile that begins at `d`. Past the head's end, the last is repeated.
INLINE int dimension_of(const struct cache *cache, int d, int m) {
    return min_int(d + 16 * m, padded_dim(cache->head_dim) - 16);
}

// Adds a page's first `tokens` values, each times its weight, in the tile's dimensions from `d` on.
// `weights` is [count][SPLIT_TOKENS].
INLINE void add_values(enum format format, int count, vfloat *sums, const float *weights, const struct cache *cache,
                       uint8_t *values, int d, int tokens, size_t ahead) {
    struct float_operand right = cache_operand(format, ATTENTION_TILE_VECTORS, ahead);
    UNROLL for (int m = 0; m < TILE_MATRICES; m++)
        right.matrices[m] = values + dimension_of(cache, d, m) * PAGE_TOKENS * value_bytes(format);
    if (format == F16) {
        float_tile(count, sums, weights, SPLIT_TOKENS, right, tokens);
        return;
    }
    // A token's scale is folded into its weight, so a tile can take only the dimensions that share a scale.
    enum { MATRICES = TILE_MATRICES < SCALE_DIMS / 16 ? TILE_MATRICES : SCALE_DIMS / 16 };
    enum { WIDTH = MATRICES * PAGE_VECTORS };
    UNROLL for (int first = 0; first < TILE_MATRICES; first += MATRICES) {
        const uint16_t *scales = scales_of(values, padded_dim(cache->head_dim), dimension_of(cache, d, first));
        struct float_operand operand = cache_operand(format, WIDTH, ahead);
        UNROLL for (int m = 0; m < MATRICES; m++) operand.matrices[m] = right.matrices[first + m];
        float scaled[ATTENTION_TILE_ROWS][PAGE_TOKENS];
        vfloat chunk[ATTENTION_TILE_ROWS * WIDTH];
        vfloat *own_sums = sums + first * PAGE_VECTORS;
        UNROLL for (int q = 0; q < count; q++) {
            UNROLL for (int i = 0; i < PAGE_TOKENS; i += LANES)
                f_store(scaled[q] + i, f_mul(f_load(weights + q * SPLIT_TOKENS + i), f_load_half(scales + i)));
            UNROLL for (int v = 0; v < WIDTH; v++) chunk[q * WIDTH + v] = own_sums[q * ATTENTION_TILE_VECTORS + v];
        }
        float_tile(count, chunk, scaled[0], PAGE_TOKENS, operand, tokens);
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < WIDTH; v++) own_sums[q * ATTENTION_TILE_VECTORS + v] = chunk[q * WIDTH + v];
    }
}

// Writes each query's weighted sum of the split's first `length` values. Meanwhile it prefetches `next`'s keys, if set.
INLINE void sum_values(enum format format, int count, const struct attention_job *job, const float *weights,
                       const struct split *split, const struct split *next, int length, float *partials) {
    const struct cache *cache = &job->op->cache;
    const int dim = padded_dim(cache->head_dim);
    for (int d = 0; d < dim; d += 16 * TILE_MATRICES) {
        vfloat sums[TILE_SUMS];
        clear_sums(sums, count, ATTENTION_TILE_VECTORS);
        for (int p = 0; p * PAGE_TOKENS < length; p++) {
            uint8_t *values = split->values[p];
            add_values(format, count, sums, weights + p * PAGE_TOKENS, cache, values, d,
                       min_int(PAGE_TOKENS, length - p * PAGE_TOKENS),
                       next ? (uintptr_t)next->keys[p] - (uintptr_t)values : 0);
        }
        UNROLL for (int v = 0; v < ATTENTION_TILE_VECTORS; v++)
            UNROLL for (int q = 0; q < count; q++)
                if (d + v * LANES < dim)
                    f_store(partials + q * job->partial_floats + d + v * LANES, sums[q * ATTENTION_TILE_VECTORS + v]);
    }
}

#define DEFINE_CACHE_TILES(format)                                                                                  \
    NOT_INLINE void score_keys_##format(int count, const float *heads, int dim, const struct split *split,          \
                                        int length, bool prefetches_values, float scores[][SPLIT_TOKENS]) {         \
        WITH_CONSTANT_ROWS(count, ATTENTION_TILE_ROWS,                                                              \
                           score_keys(format, ROWS, heads, dim, split, length, prefetches_values, scores))          \
    }                                                                                                               \
    NOT_INLINE void sum_values_##format(int count, const struct attention_job *job, const float *weights,           \
                                        const struct split *split, const struct split *next, int length,            \
                                        float *partials) {                                                             \
        WITH_CONSTANT_ROWS(count, ATTENTION_TILE_ROWS,                                                              \
                           sum_values(format, ROWS, job, weights, split, next, length, partials))                      \
    }
DEFINE_CACHE_TILES(F16)
DEFINE_CACHE_TILES(Q8_0)

// Writes partials[q], the result of each of `count` queries over a split's first `length` positions.
// The first tile to read a split prefetches its values beside the keys, and the last is given the `next` split.
INLINE void split_tile(int count, const struct attention_job *job, const struct query *queries, const float *heads,
                       const struct split *split, const struct split *next, bool is_first, int length,
                       float *partials) {
    const struct cache *cache = &job->op->cache;
    _Alignas(CACHE_LINE) float scores[ATTENTION_TILE_ROWS][SPLIT_TOKENS];
    if (cache->keys == F16) score_keys_F16(count, heads, cache->head_dim, split, length, is_first, scores);
    else score_keys_Q8_0(count, heads, cache->head_dim, split, length, is_first, scores);
    weigh_scores(count, job, queries, scores, split->start, length, partials);
    if (cache->values == F16) sum_values_F16(count, job, scores[0], split, next, length, partials);
    else sum_values_Q8_0(count, job, scores[0], split, next, length, partials);
    // A short split has too few values for `sum_values` to prefetch all of the next split's keys. Fetch the rest here.
    for (int p = length / PAGE_TOKENS; next && p < SPLIT_PAGES && (!p || next->keys[p] != next->keys[p - 1]); p++)
        for (int line = 0; line < kv_bytes(cache->keys, cache->head_dim); line += CACHE_LINE)
            prefetch_line(next->keys[p], line);
}
