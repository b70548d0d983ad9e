// Attention among the rows of each sequence, with no cache, in float32 and without the tensor cores.
//
//     qkv           float [rows][query heads, then K's heads, then V's][dim]
//     out           float [rows][query heads][dim]
//     owners        int [rows], each row's sequence
//     query_starts  int [sequences + 1], each sequence's first row
//
// A block is one warp. It takes one head of TILE_ROWS rows, and reads each key and value once for them all. It takes
// the keys a warp's width at a time, counted from their sequence's first row, with an online softmax. For the scores a
// lane has a key, and for the outputs a dimension. The running outputs are kept in `out`, so a head may have any size.
#include "runtime/common.cuh"

// A value for each of the tile's rows. In shared memory, the whole warp reads one in two loads.
struct alignas(16) RowValues {
    float of[TILE_ROWS];
};

// The rows of a tile that belong to one sequence, from `first` to `end`, as indices within the tile.
struct TilePart {
    int first, end;
    INLINE bool has(int r) const { return first <= r && r < end; }
};

// The products of this lane's key with each row's query. Both pointers are to a head, in rows of `width` floats.
INLINE RowValues score_keys(const float *queries, TilePart part, const float *keys, int key_count, int dim, int width) {
    __shared__ float shared_keys[WARP][WARP + 1];  // [key][dimension], padded so that a column spans all the banks
    __shared__ RowValues shared_queries[WARP];     // [dimension]
    const int lane = threadIdx.x;
    RowValues scores = {};
    for (int chunk = 0; chunk < dim; chunk += WARP) {
        const int d = chunk + lane;
        __syncthreads();
        UNROLL for (int k = 0; k < WARP; k++)
            shared_keys[k][lane] = k < key_count && d < dim ? keys[(u64)k * width + d] : 0;
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            shared_queries[lane].of[r] = part.has(r) && d < dim ? queries[(u64)r * width + d] : 0;
        __syncthreads();
        UNROLL for (int i = 0; i < WARP; i++) {
            const RowValues query = shared_queries[i];
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                scores.of[r] = fmaf(query.of[r], shared_keys[lane][i], scores.of[r]);
        }
    }
    return scores;
}

// A row sees those that are fewer than `window` away, and if `is_causal`, no later one.
// The grid is (tiles of rows, query heads).
extern "C" __global__ void __launch_bounds__(32)
attend_unpaged(float *out, const int *row_count, const float *qkv, int kv_heads, int dim, float scale, int is_causal,
               int window, const int *owners, const int *query_starts) {
    __shared__ RowValues weights[WARP];  // [key]
    const int tile = blockIdx.x * TILE_ROWS;
    const int head = blockIdx.y;
    const int heads = gridDim.y;
    const int lane = threadIdx.x;
    const int tile_rows = min(TILE_ROWS, *row_count - tile);
    const int width = (heads + 2 * kv_heads) * dim;
    const int out_width = heads * dim;
    const float *queries = qkv + (u64)tile * width + head * dim;
    const float *all_keys = qkv + (heads + head / (heads / kv_heads)) * dim;
    out += (u64)tile * out_width + head * dim;

    for (TilePart part = {0, 0}; part.end < tile_rows;) {
        const int sequence = owners[tile + part.end];
        const int start = query_starts[sequence], end = query_starts[sequence + 1];
        part = {part.end, min(tile_rows, end - tile)};
        const int last_row = tile + part.end - 1;
        const int first_key = start + max(tile + part.first - start - (window - 1), 0) / WARP * WARP;
        const int end_key = last_row + 1 + (is_causal ? 0 : min(end - 1 - last_row, window - 1));

        RowValues largest, sums = {};  // A lane sums the weights of its own keys.
        UNROLL for (int r = 0; r < TILE_ROWS; r++) largest.of[r] = -FLOAT_MAX;
        for (int block = first_key; block < end_key; block += WARP) {
            const int key_count = min(WARP, end_key - block);
            const float *keys = all_keys + (u64)block * width;
            const RowValues scores = score_keys(queries, part, keys, key_count, dim, width);

            RowValues rescales, divisors;
            const bool is_last = block + WARP >= end_key;
            UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                const int ahead = block + lane - (tile + r);
                const bool is_seen = lane < key_count && max(ahead, -ahead) < window && !(is_causal && ahead > 0);
                const float score = is_seen ? scores.of[r] * scale : minus_infinity();
                const float new_largest = fmaxf(largest.of[r], warp_reduce_max(score));
                const float weight = expf(score - new_largest);
                rescales.of[r] = expf(largest.of[r] - new_largest);
                largest.of[r] = new_largest;
                sums.of[r] = fmaf(sums.of[r], rescales.of[r], weight);
                weights[lane].of[r] = weight;
                divisors.of[r] = is_last ? warp_reduce_sum(sums.of[r]) : 1;
            }
            __syncthreads();

            for (int d = lane; d < dim; d += WARP) {
                RowValues outputs;
                UNROLL for (int r = 0; r < TILE_ROWS; r++)
                    outputs.of[r] = block > first_key && part.has(r) ? out[r * out_width + d] * rescales.of[r] : 0;
                for (int k = 0; k < key_count; k++) {
                    const float value = keys[(u64)k * width + kv_heads * dim + d];
                    const RowValues weight = weights[k];
                    UNROLL for (int r = 0; r < TILE_ROWS; r++) outputs.of[r] = fmaf(weight.of[r], value, outputs.of[r]);
                }
                UNROLL for (int r = 0; r < TILE_ROWS; r++)
                    if (part.has(r)) out[r * out_width + d] = is_last ? outputs.of[r] / divisors.of[r] : outputs.of[r];
            }
        }
    }
}
