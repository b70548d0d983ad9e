// Routes rows to their experts and combines the results, without the host. In between, matmul.cu does the arithmetic.
//
//     logits           float [rows, experts], from the router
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

// Takes the experts of all but the best `used_groups` out of the running. A group's worth is its best rank, or the sum
// of its best two. One warp must call.
INLINE void drop_groups(float *ranks, int experts, int groups, int used_groups, bool sums_two) {
    __shared__ float worths[MAX_EXPERTS];
    const int group_size = experts / groups;
    for (int group = threadIdx.x; group < groups; group += WARP) {
        float best = -FLOAT_MAX, second = -FLOAT_MAX;
        for (int i = 0; i < group_size; i++) {
            const float rank = ranks[group * group_size + i];
            second = fmaxf(second, min(best, rank));
            best = fmaxf(best, rank);
        }
        worths[group] = sums_two && group_size > 1 ? best + second : best;
    }
    __syncthreads();
    for (int group = threadIdx.x; group < groups; group += WARP) {
        int better = 0;
        for (int other = 0; other < groups; other++)
            better += worths[other] > worths[group] || (worths[other] == worths[group] && other < group);
        for (int i = 0; better >= used_groups && i < group_size; i++) ranks[group * group_size + i] = -FLOAT_MAX;
    }
    __syncthreads();
}

// Finds each row's best experts and their weights, as `RoutingRule` in kernels/tensors.py says. `choice_bias` and
// `expert_scales` are [experts], or null. A warp takes a row, and lane r keeps the expert that comes r-th.
extern "C" __global__ void __launch_bounds__(32)
route(float *routing, const float *logits, const int *row_count, int experts, int experts_per_row, int is_softmax,
      const float *choice_bias, int groups, int used_groups, int renormalises, float scale,
      const float *expert_scales) {
    __shared__ float ranks[MAX_EXPERTS];
    const int row = blockIdx.x;
    const int lane = threadIdx.x;
    if (row >= *row_count) return;
    logits += (u64)row * experts;

    float largest = -FLOAT_MAX, total = 0;
    if (is_softmax) {
        for (int expert = lane; expert < experts; expert += WARP) largest = fmaxf(largest, logits[expert]);
        largest = warp_reduce_max(largest);
        for (int expert = lane; expert < experts; expert += WARP) total += expf(logits[expert] - largest);
        total = warp_reduce_sum(total);
    }
    const auto probability_of = [&](int expert) {
        return is_softmax ? expf(logits[expert] - largest) / total : 1 / (1 + expf(-logits[expert]));
    };
    // Where only their order counts, logits stand in for probabilities, which could round to ties.
    const bool ranks_logits = !choice_bias && groups == 1;
    for (int expert = lane; expert < experts; expert += WARP) {
        const float rank = probability_of(expert) + (choice_bias ? choice_bias[expert] : 0.0f);
        ranks[expert] = fmaxf(ranks_logits && rank == rank ? logits[expert] : rank, -FLOAT_MAX);  // even for NaN
    }
    __syncthreads();
    if (groups > 1) drop_groups(ranks, experts, groups, used_groups, !is_softmax);

    u64 previous_key = ~0ull;
    int lane_expert = 0;
    for (int place = 0; place < experts_per_row; place++) {
        u64 best = 0;
        for (int expert = lane; expert < experts; expert += WARP) {
            const u64 key = ranking_key(ranks[expert], expert);
            if (key < previous_key && key > best) best = key;
        }
        previous_key = warp_reduce_max(best);
        if (lane == place) lane_expert = index_of_key(previous_key);
    }
    float weight = lane < experts_per_row ? probability_of(lane_expert) : 0.0f;
    if (renormalises) weight /= warp_reduce_sum(weight);
    if (lane >= experts_per_row) return;
    routing[2 * row * experts_per_row + lane] = (float)lane_expert;
    routing[(2 * row + 1) * experts_per_row + lane] =
        weight * (expert_scales ? expert_scales[lane_expert] : 1.0f) * scale;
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

// Writes or adds to each row of x its experts' weighted outputs, the best first. The grid is (rows, width / 256).
extern "C" __global__ void __launch_bounds__(256)
combine_experts(float *x, const int *row_count, int width, const float *outputs, const int *sorted_rows,
                const float *routing, int experts_per_row, int add) {
    const int row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= *row_count || column >= width) return;
    float sum = 0;
    for (int i = row * experts_per_row; i < (row + 1) * experts_per_row; i++)
        sum = fmaf(routing[i + (row + 1) * experts_per_row], outputs[(u64)sorted_rows[i] * width + column], sum);
    x += (u64)row * width + column;
    *x = add ? *x + sum : sum;
}
