// One layer's KV cache. DIM, the head's padded size, and QUANTISED_KEYS, QUANTISED_VALUES and IS_LATENT come from
// runtime/variants.py. The cache is [page][kv head][K, V], and each of K and V is
//
//     [16 tokens][DIM] halves, or bytes followed by half scales [16 tokens][DIM / 32]
//
// A latent cache has no V: its keys are its values too.

constexpr int PAGE_TOKENS = 16;
constexpr int PAGE_VALUES = PAGE_TOKENS * DIM;
constexpr int CHUNKS = DIM / 32;
constexpr int KEY_BYTES = QUANTISED_KEYS ? PAGE_VALUES + 2 * PAGE_TOKENS * CHUNKS : 2 * PAGE_VALUES;
constexpr int VALUE_BYTES = QUANTISED_VALUES ? PAGE_VALUES + 2 * PAGE_TOKENS * CHUNKS : 2 * PAGE_VALUES;
constexpr int VALUES_START = IS_LATENT ? 0 : KEY_BYTES;
constexpr int HEAD_BYTES = VALUES_START + VALUE_BYTES;

// Where one KV head of one page starts in the cache.
INLINE u64 head_offset(int page, int kv_heads, int kv_head) { return ((u64)page * kv_heads + kv_head) * HEAD_BYTES; }

// A sequence's page table. `page_tables` holds the tables' common length, the number of cache groups, and then the
// tables [sequences][groups][length].
INLINE const int *page_table_of(const int *page_tables, int sequence, int group) {
    return page_tables + 2 + ((u64)sequence * page_tables[1] + group) * page_tables[0];
}

// A warp stores 32 values of one token in K or V, a lane each, at `index` = token · DIM + dimension.
// A value beyond the format's range is clamped, since infinity times a masked weight of 0 would be NaN.
template <bool QUANTISED> INLINE void store_chunk(u8 *out, int index, float value) {
    if constexpr (QUANTISED) {
        value = clamp_magnitude(value, 127 * 512.0f);
        const float scale = __uint_as_float(warp_reduce_max(magnitude_bits(value))) / 127;
        out[index] = (u8)__float2int_rn(scale > 1e-30f ? value * (1 / scale) : 0.0f);
        if (threadIdx.x % WARP == 0) ((u16 *)(out + PAGE_VALUES))[index / 32] = half_from_float(scale);
    } else {
        ((u16 *)out)[index] = half_from_float(clamp_magnitude(value, HALF_MAX));
    }
}

INLINE float chunk_scale(const u8 *in, u32 index) {
    return float_from_half(((const u16 *)(in + PAGE_VALUES))[index / 32]);
}

// Reads back one value that `store_chunk` wrote.
template <bool QUANTISED> INLINE float load_element(const u8 *in, int index) {
    return QUANTISED ? (signed char)in[index] * chunk_scale(in, index) : float_from_half(((const u16 *)in)[index]);
}

// Loads 2, 4, 8 or 16 bytes in one instruction. The words beyond them are 0.
template <int BYTES> INLINE uint4 load_bytes(const u8 *in) {
    if constexpr (BYTES == 16) {
        return *(const uint4 *)in;
    } else if constexpr (BYTES == 8) {
        const uint2 words = *(const uint2 *)in;
        return make_uint4(words.x, words.y, 0, 0);
    } else {
        return make_uint4(BYTES == 4 ? *(const u32 *)in : *(const u16 *)in, 0, 0, 0);
    }
}

// Reads back 2, 4 or 8 neighbouring values as halves. `index` is a multiple of COUNT.
template <bool QUANTISED, int COUNT> INLINE uint4 load_halves(const u8 *in, u32 index) {
    if constexpr (!QUANTISED) {
        return load_bytes<2 * COUNT>(in + 2 * index);
    } else {
        const uint4 bytes = load_bytes<COUNT>(in + index);
        const float scale = chunk_scale(in, index);
        u32 halves[4] = {};
        UNROLL for (int i = 0; i < COUNT; i += 2) {
            const u32 word = word_of(bytes, i / 4);
            halves[i / 2] = pack_halves(byte_of(word, i % 4) * scale, byte_of(word, i % 4 + 1) * scale);
        }
        return make_uint4(halves[0], halves[1], halves[2], halves[3]);
    }
}
