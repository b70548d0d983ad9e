// Norms each head of Q and K if asked, rotates them, and writes K and V to their pages, in one pass over QKV.
//
//     qkv           float [rows][query heads, then K's heads, then V's][dim]
//     q_norm        float [dim], or null, and k_norm and v_norm likewise
//     table         `Rope.table`: for fine positions and then for coarse ones, [cosines, sines][pairs]
//     pair_streams  int [pairs], or null. For M-RoPE, the row of `streams` [any][stream_length] that positions a pair
//     query_scales  float [any], or null: what Q is multiplied by, for each run of `query_scale_tokens` positions
//     positions     int [rows], each row's position
//     owners        int [rows], each row's sequence
//
// With `is_neox`, pair i is dimensions i and pairs + i. Otherwise it is 2 i and 2 i + 1.
// A warp takes one head of one row: the grid is (rows, all three kinds of head / 4).

constexpr int FINE_POSITIONS = 256;  // as in rope.py
constexpr int STORED_HEADS = IS_LATENT ? 1 : 2;  // for each KV head

extern "C" __global__ void __launch_bounds__(128, 4)
rope_store(float *qkv, int width, int head_stride, const int *row_count, int heads, int kv_heads, int dim,
           const float *q_norm, const float *k_norm, const float *v_norm, float epsilon, const float *table, int pairs,
           int is_neox, const int *pair_streams, const int *streams, int stream_length, const float *query_scales,
           int query_scale_tokens, u8 *cache, const int *positions, const int *owners, const int *page_tables,
           int cache_group) {
    __shared__ float block_heads[4][DIM];  // where a lane finds the other value of its pair
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    const int row = blockIdx.x;
    const int head = blockIdx.y * 4 + warp;
    if (row >= *row_count) return;
    const bool is_query = head < heads;
    const bool is_value = head >= heads + kv_heads;
    const bool is_idle = head >= heads + STORED_HEADS * kv_heads;
    const int position = positions[row];
    const int token = position % PAGE_TOKENS;
    float *source = qkv + (u64)row * width + head * head_stride;

    float values[CHUNKS];
    float squares = 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        values[chunk] = !is_idle && chunk * WARP + lane < dim ? source[chunk * WARP + lane] : 0.0f;
        squares = fmaf(values[chunk], values[chunk], squares);
    }
    const float *norm = is_query ? q_norm : is_value ? v_norm : k_norm;
    if (norm) {
        const float scale = 1 / sqrtf(warp_reduce_sum(squares) / dim + epsilon);
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
            if (chunk * WARP + lane < dim) values[chunk] = values[chunk] * scale * norm[chunk * WARP + lane];
    }

    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) block_heads[warp][chunk * WARP + lane] = values[chunk];
    __syncthreads();
    if (is_idle) return;

    const int page = is_query ? 0 : page_table_of(page_tables, owners[row], cache_group)[position / PAGE_TOKENS];
    const float query_scale = query_scales ? query_scales[position / query_scale_tokens] : 1.0f;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int d = chunk * WARP + lane;
        float value = values[chunk];
        if (!is_value && d < 2 * pairs) {
            const bool is_second = is_neox ? d >= pairs : d % 2;
            const int i = is_neox ? d - is_second * pairs : d / 2;
            const int gap = is_neox ? pairs : 1;
            const int rope_position = pair_streams ? streams[pair_streams[i] * stream_length + row] : position;
            const float *fine = table + (u64)(rope_position % FINE_POSITIONS) * 2 * pairs;
            const float *coarse = table + (u64)(FINE_POSITIONS + rope_position / FINE_POSITIONS) * 2 * pairs;
            // The angle is the sum of a fine angle, for position % 256, and a coarse angle, for the rest.
            const float cosine = fine[i] * coarse[i] - fine[pairs + i] * coarse[pairs + i];
            const float sine = fine[pairs + i] * coarse[i] + fine[i] * coarse[pairs + i];
            value =
                value * cosine + (is_second ? block_heads[warp][d - gap] * sine : block_heads[warp][d + gap] * -sine);
        }
        if (is_query) {
            if (d < dim) source[d] = value * query_scale;
            continue;
        }
        u8 *out = cache + head_offset(page, kv_heads, (head - heads) % kv_heads);
        if (is_value) store_chunk<QUANTISED_VALUES>(out + VALUES_START, token * DIM + d, value);
        else store_chunk<QUANTISED_KEYS>(out, token * DIM + d, value);
    }
}

// Reads K and V back into QKV. A thread takes a dimension: the grid is (rows, KV heads).
extern "C" __global__ void __launch_bounds__(576)
fetch(float *qkv, const int *row_count, int width, int dim, const u8 *cache, const int *positions, const int *owners,
      const int *page_tables, int cache_group) {
    const int row = blockIdx.x;
    const int d = threadIdx.x;
    const int kv_heads = gridDim.y;
    if (row >= *row_count || d >= dim) return;
    const int page = page_table_of(page_tables, owners[row], cache_group)[positions[row] / PAGE_TOKENS];
    const int token = positions[row] % PAGE_TOKENS;
    const u8 *head = cache + head_offset(page, kv_heads, blockIdx.y);
    float *key = qkv + (u64)(row + 1) * width - (STORED_HEADS * kv_heads - blockIdx.y) * dim + d;
    key[0] = load_element<QUANTISED_KEYS>(head, token * DIM + d);
    if (!IS_LATENT) key[kv_heads * dim] = load_element<QUANTISED_VALUES>(head + VALUES_START, token * DIM + d);
}
