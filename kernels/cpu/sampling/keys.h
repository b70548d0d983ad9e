// Sort keys: a candidate as one integer that orders by logit, with the lower token winning a tie.
//
// A key's upper 32 bits are the logit's "rank": its bits, changed so that they sort as an unsigned integer. The lower
// 32 are the complement of the token.
#pragma once

#include "simd/half.h"

// An integer that orders as the logit does. Adding 0 makes -0 the same as 0.
INLINE uint32_t rank_of_logit(float logit) {
    const uint32_t bits = bits_of_float(logit + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float logit_of_rank(uint32_t rank) { return float_from_bits(rank >> 31 ? rank & 0x7fffffffu : ~rank); }

// The better candidate has the larger key, and no two have the same.
INLINE uint64_t sort_key(float logit, int token) { return (uint64_t)rank_of_logit(logit) << 32 | ~(uint32_t)token; }

INLINE float logit_of_key(uint64_t key) { return logit_of_rank(key >> 32); }

INLINE int32_t token_of_key(uint64_t key) { return (int32_t)~(uint32_t)key; }

// The index of the median of the first, the middle and the last key.
INLINE int median_key_index(const uint64_t *keys, int count) {
    const uint64_t first = keys[0], middle = keys[count / 2], last = keys[count - 1];
    if ((first < middle) == (middle < last)) return count / 2;
    return (middle < first) == (first < last) ? 0 : count - 1;
}

// Quickselect: puts the k largest keys first, in order if `sorted`, and in any case with the smallest of them last.
static void select_keys(uint64_t *keys, int count, int k, bool sorted) {
    while (count > 1 && k > 0) {
        const int pivot_index = median_key_index(keys, count);
        const uint64_t pivot = keys[pivot_index];
        keys[pivot_index] = keys[count - 1];
        int num_larger = 0;
        for (int i = 0; i < count - 1; i++) {
            const uint64_t key = keys[i];
            keys[i] = keys[num_larger];
            keys[num_larger] = key;
            num_larger += key > pivot;  // without a branch, which would be mispredicted half the time
        }
        keys[count - 1] = keys[num_larger];
        keys[num_larger] = pivot;
        if (num_larger >= k) {
            count = num_larger;
            continue;
        }
        if (sorted) select_keys(keys, num_larger, num_larger, true);
        const int num_placed = num_larger + 1;
        keys += num_placed;
        count -= num_placed;
        k -= num_placed;
    }
}
