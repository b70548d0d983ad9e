// One layer's KV cache. DIM, the head's size rounded up to 32, and QUANTISED_KEYS and QUANTISED_VALUES come from
// runtime/variants.py. The cache is [page][kv head], each holding
//
//     K  [16 tokens][DIM] halves, or bytes followed by half scales [16 tokens][DIM / 32]
//     V  [DIM][16 tokens] halves, or bytes followed by half scales [DIM / 32][16 tokens]
//
// so that a lane's operands for the tensor cores are neighbours in memory, for Q·K and for P·V alike.

constexpr int PAGE_TOKENS = 16;
constexpr int PAGE_VALUES = PAGE_TOKENS * DIM;
constexpr int CHUNKS = DIM / 32;
constexpr int KEY_BYTES = QUANTISED_KEYS ? PAGE_VALUES + 2 * PAGE_TOKENS * CHUNKS : 2 * PAGE_VALUES;
constexpr int HEAD_BYTES = KEY_BYTES + (QUANTISED_VALUES ? PAGE_VALUES + 2 * PAGE_TOKENS * CHUNKS : 2 * PAGE_VALUES);

// Where one KV head of one page starts in the cache.
INLINE u64 head_offset(int page, int kv_heads, int kv_head) { return ((u64)page * kv_heads + kv_head) * HEAD_BYTES; }

// A sequence's page table. `page_tables` holds the tables' common length, and then the tables [sequences][length].
INLINE const int *page_table_of(const int *page_tables, int sequence) {
    return page_tables + 1 + (u64)sequence * page_tables[0];
}

// A warp stores 32 values of one token, a lane each, at `index` among the values and `scale_index` among the scales.
// A value beyond the format's range is clamped, since infinity times a masked weight of 0 would be NaN.
template <bool QUANTISED> INLINE void store_chunk(u8 *out, int index, int scale_index, float value) {
    if constexpr (QUANTISED) {
        value = clamp_magnitude(value, 127 * 512.0f);
        const float scale = __uint_as_float(warp_reduce_max(magnitude_bits(value))) / 127;
        out[index] = (u8)__float2int_rn(scale > 1e-30f ? value * (1 / scale) : 0.0f);
        if (threadIdx.x % WARP == 0) ((u16 *)(out + PAGE_VALUES))[scale_index] = half_from_float(scale);
    } else {
        ((u16 *)out)[index] = half_from_float(clamp_magnitude(value, HALF_MAX));
    }
}

// Reads back one value that `store_chunk` wrote.
template <bool QUANTISED> INLINE float load_element(const u8 *in, int index, int scale_index) {
    if constexpr (!QUANTISED) return float_from_half(((const u16 *)in)[index]);
    return (signed char)in[index] * float_from_half(((const u16 *)(in + PAGE_VALUES))[scale_index]);
}

// Bytes `first` and `first + 1` of a word, each times its scale, as two halves.
INLINE u32 dequantise_pair(u32 bytes, int first, float low_scale, float high_scale) {
    return pack_halves(byte_of(bytes, first) * low_scale, byte_of(bytes, first + 1) * high_scale);
}

// Dimensions 32 chunk + 8 t onwards of one token, as 8 halves.
INLINE uint4 load_keys(const u8 *kv_page, int token, int chunk, int t) {
    const int index = (token * CHUNKS + chunk) * 4 + t;
    if constexpr (!QUANTISED_KEYS) return ((const uint4 *)kv_page)[index];
    const uint2 bytes = ((const uint2 *)kv_page)[index];
    const float scale = float_from_half(((const u16 *)(kv_page + PAGE_VALUES))[token * CHUNKS + chunk]);
    return make_uint4(dequantise_pair(bytes.x, 0, scale, scale), dequantise_pair(bytes.x, 2, scale, scale),
                      dequantise_pair(bytes.y, 0, scale, scale), dequantise_pair(bytes.y, 2, scale, scale));
}

// Tokens 4 t onwards of one dimension, as 4 halves.
INLINE uint2 load_values(const u8 *kv_page, int dim, int t) {
    const u8 *values = kv_page + KEY_BYTES;
    if constexpr (!QUANTISED_VALUES) return ((const uint2 *)values)[dim * 4 + t];
    const u32 bytes = ((const u32 *)values)[dim * 4 + t];
    const uint2 scales = ((const uint2 *)(values + PAGE_VALUES))[dim / 32 * 4 + t];
    return make_uint2(dequantise_pair(bytes, 0, half_of(scales.x, 0), half_of(scales.x, 1)),
                      dequantise_pair(bytes, 2, half_of(scales.y, 0), half_of(scales.y, 1)));
}
