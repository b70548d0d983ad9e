// Norms each head of Q and K if asked, rotates them, and writes K and V to their pages, in one pass over QKV.
// A warp takes one head of one row: the grid is (rows, all three kinds of head / 4).

constexpr int FINE_POSITIONS = 256;  // as in rope.py

extern "C" __global__ void __launch_bounds__(128)
rope_store(float *qkv, const int *rows, int heads, int kv_heads, int dim, const float *q_norm, const float *k_norm,
           float epsilon, const float *table, int pairs, int halves, const int *pair_streams, const int *streams,
           int stream_length, u8 *cache, const int *positions, const int *owners, const int *tables) {
    __shared__ float all_heads[4][DIM];  // where a lane finds the other value of its pair
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = blockIdx.x, head = blockIdx.y * 4 + warp;
    if (row >= *rows) return;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads, is_spare = head >= heads + 2 * kv_heads;
    const int position = positions[row], token = position % PAGE_TOKENS;
    float *source = qkv + ((u64)row * (heads + 2 * kv_heads) + head) * dim;

    float values[CHUNKS], squares = 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        values[chunk] = !is_spare && chunk * WARP + lane < dim ? source[chunk * WARP + lane] : 0.0f;
        squares = fmaf(values[chunk], values[chunk], squares);
    }
    if (const float *norm = is_query ? q_norm : is_value ? nullptr : k_norm) {
        const float scale = 1 / sqrtf(sum_of_lanes(squares) / dim + epsilon);
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
            if (chunk * WARP + lane < dim) values[chunk] = values[chunk] * scale * norm[chunk * WARP + lane];
    }

    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) all_heads[warp][chunk * WARP + lane] = values[chunk];
    __syncthreads();
    if (is_spare) return;

    const int page = pages_of(tables, owners[row])[position / PAGE_TOKENS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int d = chunk * WARP + lane;
        float value = values[chunk];
        if (!is_value && d < 2 * pairs) {
            const bool is_second = halves ? d >= pairs : d % 2;
            const int i = halves ? d - is_second * pairs : d / 2, gap = halves ? pairs : 1;
            const int place = pair_streams ? streams[pair_streams[i] * stream_length + row] : position;
            const float *fine = table + (u64)(place % FINE_POSITIONS) * 2 * pairs;
            const float *coarse = table + (u64)(FINE_POSITIONS + place / FINE_POSITIONS) * 2 * pairs;
            const float cosine = fine[i] * coarse[i] - fine[pairs + i] * coarse[pairs + i];
            const float sine = fine[pairs + i] * coarse[i] + fine[i] * coarse[pairs + i];
            value = value * cosine + (is_second ? all_heads[warp][d - gap] * sine : all_heads[warp][d + gap] * -sine);
        }
        if (is_query) {
            if (d < dim) source[d] = value;
            continue;
        }
        u8 *out = cache + head_offset(page, kv_heads, (head - heads) % kv_heads);
        if (is_value)
            store_chunk<QUANTISED_VALUES>(out + KEY_BYTES, d * PAGE_TOKENS + token, chunk * PAGE_TOKENS + token, value);
        else store_chunk<QUANTISED_KEYS>(out, token * DIM + d, token * CHUNKS + chunk, value);
    }
}

// Reads K and V back into QKV. A thread takes a dimension: the grid is (rows, KV heads).
extern "C" __global__ void __launch_bounds__(256)
fetch(float *qkv, const int *rows, int width, int dim, const u8 *cache, const int *positions, const int *owners,
      const int *tables) {
    const int row = blockIdx.x, d = threadIdx.x, kv_heads = gridDim.y;
    if (row >= *rows || d >= dim) return;
    const int page = pages_of(tables, owners[row])[positions[row] / PAGE_TOKENS], token = positions[row] % PAGE_TOKENS;
    const u8 *head = cache + head_offset(page, kv_heads, blockIdx.y);
    float *key = qkv + (u64)(row + 1) * width - (2 * kv_heads - blockIdx.y) * dim + d;
    key[0] = load_one<QUANTISED_KEYS>(head, token * DIM + d, token * CHUNKS + d / 32);
    key[kv_heads * dim] =
        load_one<QUANTISED_VALUES>(head + KEY_BYTES, d * PAGE_TOKENS + token, d / 32 * PAGE_TOKENS + token);
}
