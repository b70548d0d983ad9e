// One layer's KV cache, in float16: [page][kv head], each holding
//
//   K  [head_dim][16 tokens]                      so that a dimension of 16 keys is one load, and
//   V  [head_dim / 16][16 tokens][16 dimensions]  so that 16 dimensions of a value are.
//
// Both are then matrices 16 wide, like a strip of weights, and float_tile.h multiplies by all three.
#pragma once

#include "device.h"

enum { PAGE_TOKENS = 16, MAX_HEAD_DIM = 512 };

INLINE int padded_dim(int head_dim) { return divide_up(head_dim, 16) * 16; }
INLINE size_t head_halves(int head_dim) { return (size_t)PAGE_TOKENS * (head_dim + padded_dim(head_dim)); }

INLINE uint16_t *keys_of(const struct cache *cache, int page, int kv_head) {
    return cache->data + ((size_t)page * cache->kv_heads + kv_head) * head_halves(cache->head_dim);
}

INLINE uint16_t *values_of(const struct cache *cache, int page, int kv_head) {
    return keys_of(cache, page, kv_head) + PAGE_TOKENS * cache->head_dim;
}

INLINE const int32_t *pages_of(const struct batch *batch, int sequence) {
    return batch->pages + (size_t)sequence * batch->max_pages;
}
