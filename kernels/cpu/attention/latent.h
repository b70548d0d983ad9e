// A latent cache stores only keys, which serve as its values too. cache.h gives the two different layouts, so a task
// rearranges a split's keys into values, once for all of its queries. The head's size is a multiple of 16.
#pragma once

#include "attention/plan.h"

enum { MAX_VALUE_PAGE_BYTES = PAGE_TOKENS * MAX_HEAD_DIM * 2 };

// Transposes 16 by 16 values. Interleaving the two halves rotates an index's eight bits by one, and four such rounds
// exchange its row and its column. Compilers turn each round into a few vector shuffles.
#define DEFINE_TRANSPOSE(name, type)                                                  \
    INLINE void interleave_##name(type *restrict out, const type *restrict in) {      \
        for (int i = 0; i < 128; i++) {                                               \
            out[2 * i] = in[i];                                                       \
            out[2 * i + 1] = in[128 + i];                                             \
        }                                                                             \
    }                                                                                 \
    INLINE void transpose_##name(type *out, const type *in) {                         \
        _Alignas(CACHE_LINE) type one[256], other[256];                               \
        interleave_##name(one, in);                                                   \
        interleave_##name(other, one);                                                \
        interleave_##name(one, other);                                                \
        interleave_##name(out, one);                                                  \
    }
DEFINE_TRANSPOSE(halves, uint16_t)
DEFINE_TRANSPOSE(bytes, uint8_t)

// Writes one page's keys in the layout of values. Quantised ones keep their scales, which lie alike in both.
static void keys_as_values(const struct cache *cache, uint8_t *values, const uint8_t *keys) {
    const int count = PAGE_TOKENS * cache->head_dim;
    for (int i = 0; i < count; i += 16 * PAGE_TOKENS) {
        if (cache->keys == F16) transpose_halves((uint16_t *)values + i, (const uint16_t *)keys + i);
        else transpose_bytes(values + i, keys + i);
    }
    if (cache->keys != F16) memcpy(values + count, keys + count, kv_bytes(Q8_0, cache->head_dim) - count);
}
