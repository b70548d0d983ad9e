// Routes rows to their experts and combines the results, without the host. In between, matmul.cu does the arithmetic.
//
//     scores           float [rows, experts], from the router
//     routing          float [rows, 2, experts_per_row], each row's experts, the best first, and then their weights
//     sorted_rows      int [rows, experts_per_row], where each assignment lies in the experts' inputs and outputs
//     runs             `ExpertRun` [1 + their number], after a header that holds that number
//
// An assignment is one row with one of its experts. The experts' inputs and outputs have a row for each, sorted so that
// one expert's rows are neighbours and begin a tile. Their order within an expert is left to chance, since a product's
// bits do not depend on its row.
#include "runtime/common.cuh"
#include "sampling/ranking.cuh"

constexpr int MAX_EXPERTS = 512;  // as in kernels/tensors.py

// Finds each row's best experts and their weights. A warp takes a row, and lane r keeps the expert of rank r.
extern "C" __global__ void __launch_bounds__(32)
choose_experts(float *routing, const float *scores, const int *row_count, int experts, int experts_per_row) {
    const int row = blockIdx.x;
    const int lane = threadIdx.x;
    if (row >= *row_count) return;
    scores += (u64)row * experts;
    u64 previous_key = ~0ull;
    int lane_expert = 0;
    for (int rank = 0; rank < experts_per_row; rank++) {
        u64 best = 0;
        for (int expert = lane; expert < experts; expert += WARP) {
            const u64 key = ranking_key(fmaxf(scores[expert], -FLOAT_MAX), expert);  // so that even NaN has a key
            if (key < previous_key && key > best) best = key;
        }
        previous_key = warp_reduce_max(best);
        if (lane == rank) lane_expert = index_of_key(previous_key);
    }
    const float score = lane < experts_per_row ? fmaxf(scores[lane_expert], -FLOAT_MAX) : minus_infinity();
    const float weight = expf(score - warp_reduce_max(score));
    const float sum = warp_reduce_sum(weight);
    if (lane < experts_per_row) {
        routing[2 * row * experts_per_row + lane] = (float)lane_expert;
        routing[(2 * row + 1) * experts_per_row + lane] = weight / sum;
    }
}

// A counting sort of the assignments by expert, which also cuts each expert's rows into runs of `run_rows`. It is one
// block, with a thread for each expert.
extern "C" __global__ void __launch_bounds__(512)
sort_by_expert(int *sorted_rows, int *runs, const float *routing, const int *row_count, int experts_per_row,
               int run_rows) {
    __shared__ int cursors[MAX_EXPERTS];
    const int expert = threadIdx.x;
    const int assignments = *row_count * experts_per_row;
    const auto expert_of = [=](int i) { return (int)routing[i + i / experts_per_row * experts_per_row]; };
    cursors[expert] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < assignments; i += blockDim.x) atomicAdd(&cursors[expert_of(i)], 1);
    __syncthreads();

    const int count = cursors[expert];
    const int run_count = divide_up(count, run_rows);
    // One scan finds where this expert's runs begin, in the high word, and where its rows begin, in the low word.
    const u64 before = block_exclusive_sum((u64)run_count << 32 | divide_up(count, TILE_ROWS) * TILE_ROWS);
    const int first_run = (int)(before >> 32);
    const int first_row = (int)(u32)before;
    for (int i = 0; i < run_count; i++)
        ((ExpertRun *)runs)[1 + first_run + i] = {expert, first_row + i * run_rows, first_row + count};
    if (expert == (int)blockDim.x - 1) runs[0] = first_run + run_count;
    cursors[expert] = first_row;
    __syncthreads();
    for (int i = threadIdx.x; i < assignments; i += blockDim.x) sorted_rows[i] = atomicAdd(&cursors[expert_of(i)], 1);
}

// Adds to each row of x its experts' weighted outputs, the best first. The grid is (rows, width / 256).
extern "C" __global__ void __launch_bounds__(256)
combine_experts(float *x, const int *row_count, int width, const float *outputs, const int *sorted_rows,
                const float *routing, int experts_per_row) {
    const int row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= *row_count || column >= width) return;
    float sum = 0;
    for (int i = row * experts_per_row; i < (row + 1) * experts_per_row; i++)
        sum = fmaf(routing[i + (row + 1) * experts_per_row], outputs[(u64)sorted_rows[i] * width + column], sum);
    x[(u64)row * width + column] += sum;
}
