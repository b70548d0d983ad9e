// Norms each head of Q and K if asked, rotates them, and writes K and V to their pages, in one pass over QKV.
// A warp takes one head of one row: the grid is (rows, all three kinds of head / 4).

constexpr int FINE_POSITIONS = 256;  // as in rope.py

extern "C" __global__ void __launch_bounds__(128)
rope_store(float *qkv, const int *rows, int heads, int kv_heads, int dim, const float *q_norm, const float *k_norm,
           float epsilon, const float *table, int pairs, u8 *cache, const int *positions, const int *owners,
           const int *tables) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = blockIdx.x, head = blockIdx.y * 4 + warp;
    if (row >= *rows || head >= heads + 2 * kv_heads) return;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    const int position = positions[row], token = position % PAGE_TOKENS;
    float *source = qkv + ((u64)row * (heads + 2 * kv_heads) + head) * dim;

    float values[CHUNKS], squares = 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        values[chunk] = chunk * WARP + lane < dim ? source[chunk * WARP + lane] : 0.0f;
        squares = fmaf(values[chunk], values[chunk], squares);
    }
    if (const float *norm = is_query ? q_norm : is_value ? nullptr : k_norm) {
        const float scale = 1 / sqrtf(sum_of_lanes(squares) / dim + epsilon);
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
            if (chunk * WARP + lane < dim) values[chunk] = values[chunk] * scale * norm[chunk * WARP + lane];
    }

    const float *fine = table + (u64)(position % FINE_POSITIONS) * 2 * pairs;
    const float *coarse = table + (u64)(FINE_POSITIONS + position / FINE_POSITIONS) * 2 * pairs;
    const int page = pages_of(tables, owners[row])[position / PAGE_TOKENS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int d = chunk * WARP + lane, i = d / 2;
        float value = values[chunk];
        const float partner = __shfl_xor_sync(ALL_LANES, value, 1);
        if (!is_value && i < pairs) {
            const float cosine = fine[i] * coarse[i] - fine[pairs + i] * coarse[pairs + i];
            const float sine = fine[pairs + i] * coarse[i] + fine[i] * coarse[pairs + i];
            value = value * cosine + partner * (d % 2 ? sine : -sine);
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
