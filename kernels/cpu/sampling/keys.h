// Candidates as integers that sort by logit, with the lower token winning a tie.
#pragma once

#include "simd/half.h"

// An integer that orders as the logit does. Adding 0 makes -0 the same as 0.
INLINE uint32_t rank_of(float logit) {
    uint32_t bits = bits_of_float(logit + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float logit_of(uint32_t rank) { return float_from_bits(rank >> 31 ? rank & 0x7fffffffu : ~rank); }

// The better candidate has the larger key, and no two have the same.
INLINE uint64_t key_of(float logit, int token) { return (uint64_t)rank_of(logit) << 32 | ~(uint32_t)token; }

// Puts the k largest keys first, in order if `sorted`, and in any case with the smallest of them last.
static void select_keys(uint64_t *keys, int count, int k, bool sorted) {
    while (count > 1 && k > 0) {
        uint64_t a = keys[0], b = keys[count / 2], c = keys[count - 1];
        int middle = (a < b) == (b < c) ? count / 2 : (b < a) == (a < c) ? 0 : count - 1, larger = 0;
        const uint64_t pivot = keys[middle];
        keys[middle] = keys[count - 1];
        for (int i = 0; i < count - 1; i++) {  // without a branch, which would be wrong half the time
            uint64_t key = keys[i];
            keys[i] = keys[larger];
            keys[larger] = key;
            larger += key > pivot;
        }
        keys[count - 1] = keys[larger];
        keys[larger] = pivot;
        if (larger >= k) {
            count = larger;
            continue;
        }
        if (sorted) select_keys(keys, larger, larger, true);
        keys += larger + 1, count -= larger + 1, k -= larger + 1;
    }
}
