// One layer's KV cache: [page][kv head], each holding
//
//   K  [head_dim][16 tokens]                      so that a dimension of 16 keys is one load, and
//   V  [head_dim / 16][16 tokens][16 dimensions]  so that 16 dimensions of a value are one load.
//
// Both are then matrices of 16 columns, and matmul/float_tile.h multiplies by them as it does by weights.
// Each is float16, or for Q8_0, int8 values followed by float16 scales [head_dim / 32][16 tokens].
// A latent cache has no V.
#pragma once

#include "runtime/base.h"

enum { PAGE_TOKENS = 16, MAX_HEAD_DIM = 576, SCALE_DIMS = 32 };

// V's dimensions are padded to a multiple of 16.
INLINE int padded_dim(int head_dim) { return divide_up(head_dim, 16) * 16; }

// The size of one KV head's K, or its V, in one page.
INLINE int kv_bytes(enum format format, int dim) {
    return PAGE_TOKENS * (format == F16 ? 2 * dim : dim + 2 * divide_up(dim, SCALE_DIMS));
}

INLINE int head_bytes(const struct cache *cache) {
    const int value_bytes = cache->is_latent ? 0 : kv_bytes(cache->values, padded_dim(cache->head_dim));
    return kv_bytes(cache->keys, cache->head_dim) + value_bytes;
}

INLINE uint8_t *keys_of(const struct cache *cache, int page, int kv_head) {
    return cache->data + ((size_t)page * cache->kv_heads + kv_head) * head_bytes(cache);
}

INLINE uint8_t *values_of(const struct cache *cache, int page, int kv_head) {
    return keys_of(cache, page, kv_head) + kv_bytes(cache->keys, cache->head_dim);
}

// The 16 tokens' scales for dimension d, in a quantised K or V that has `dim` dimensions.
INLINE uint16_t *scales_of(uint8_t *kv, int dim, int d) {
    return (uint16_t *)(kv + PAGE_TOKENS * dim) + d / SCALE_DIMS * PAGE_TOKENS;
}

// A sequence's page table.
INLINE const int32_t *page_table_of(const struct batch *batch, int sequence) {
    return batch->pages + (size_t)sequence * batch->max_pages;
}
