// Attention among the rows of each sequence, with no cache, in float32 and without the tensor cores.
//
//     qkv           float [rows][query heads, then K's heads, then V's][dim]
//     out           float [rows][query heads][dim]
//     owners        int [rows], each row's sequence
//     query_starts  int [sequences + 1], each sequence's first row
#include "runtime/common.cuh"

constexpr int MAX_CHUNKS = 576 / WARP;  // for MAX_HEAD_DIM in kernels/tensors.py

// A row sees those that are fewer than `window` away, and if `is_causal`, no later one. A warp takes one head of one
// row, and goes through the keys in order with an online softmax. The grid is (rows, query heads).
extern "C" __global__ void __launch_bounds__(32)
attend_unpaged(float *out, const int *row_count, const float *qkv, int kv_heads, int dim, float scale, int is_causal,
               int window, const int *owners, const int *query_starts) {
    const int row = blockIdx.x;
    const int head = blockIdx.y;
    const int heads = gridDim.y;
    const int lane = threadIdx.x;
    if (row >= *row_count) return;
    const int width = (heads + 2 * kv_heads) * dim;
    const int first = row - min(row - query_starts[owners[row]], window - 1);
    const int last = is_causal ? row : row + min(query_starts[owners[row] + 1] - 1 - row, window - 1);
    const float *query = qkv + (u64)row * width + head * dim;

    float outputs[MAX_CHUNKS] = {};
    float max_score = minus_infinity();
    float sum = 0;
    for (int other = first; other <= last; other++) {
        const float *key = qkv + (u64)other * width + (heads + head / (heads / kv_heads)) * dim;
        const float *value = key + kv_heads * dim;
        float product = 0;
        for (int d = lane; d < dim; d += WARP) product = fmaf(query[d], key[d], product);
        const float score = warp_reduce_sum(product) * scale;
        const float new_max = fmaxf(max_score, score);
        const float rescale = expf(max_score - new_max);
        const float weight = expf(score - new_max);
        max_score = new_max;
        sum = fmaf(sum, rescale, weight);
        UNROLL for (int chunk = 0; chunk < MAX_CHUNKS; chunk++)
            if (chunk * WARP + lane < dim)
                outputs[chunk] = fmaf(outputs[chunk], rescale, weight * value[chunk * WARP + lane]);
    }
    UNROLL for (int chunk = 0; chunk < MAX_CHUNKS; chunk++)
        if (chunk * WARP + lane < dim)
            out[((u64)row * heads + head) * dim + chunk * WARP + lane] = outputs[chunk] / sum;
}
