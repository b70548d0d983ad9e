// Routing rows to experts and back, with no word to the host. Between the two, matmul.cu does the arithmetic.
//
// A choice is one of a row's `used` experts, numbered row · used + rank. Each gets a place: a row of the buffers that
// the experts read and write, in which one expert's places are neighbours and begin a tile. Which of them a choice gets
// is left to chance, since a product's bits do not depend on its row.
#include "common.cuh"
#include "ranking.cuh"

constexpr int MAX_EXPERTS = 512;  // as in backend.py

// A warp for each row. Lane r keeps the choice of rank r.
extern "C" __global__ void __launch_bounds__(32)
choose(int *chosen, float *shares, const float *scores, const int *rows, int experts, int used) {
    const int row = blockIdx.x, lane = threadIdx.x;
    if (row >= *rows) return;
    scores += (u64)row * experts;
    u64 last = ~0ull;
    int own = 0;
    for (int rank = 0; rank < used; rank++) {
        u64 best = 0;
        for (int expert = lane; expert < experts; expert += WARP) {
            const u64 key = key_of(fmaxf(scores[expert], -FLOAT_MAX), expert);  // so that even NaN has a key
            if (key < last && key > best) best = key;
        }
        last = max_of_lanes(best);
        if (lane == rank) own = token_of(last);
    }
    const float score = lane < used ? fmaxf(scores[own], -FLOAT_MAX) : minus_infinity();
    const float weight = expf(score - max_of_lanes(score)), sum = sum_of_lanes(weight);
    if (lane < used) chosen[row * used + lane] = own, shares[row * used + lane] = weight / sum;
}

// One block, with a thread for each expert. Cuts each one's places into runs of `run_rows`, and lists them in `runs`
// after a first that holds their number.
extern "C" __global__ void __launch_bounds__(512)
place(int *places, int *runs, const int *chosen, const int *rows, int used, int run_rows) {
    __shared__ int cursors[MAX_EXPERTS];
    const int expert = threadIdx.x, choices = *rows * used;
    cursors[expert] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += blockDim.x) atomicAdd(&cursors[chosen[i]], 1);
    __syncthreads();

    const int count = cursors[expert], own_runs = divide_up(count, run_rows);
    const u64 before = sum_before((u64)own_runs << 32 | divide_up(count, TILE_ROWS) * TILE_ROWS);
    const int first_run = (int)(before >> 32), first = (int)(u32)before;
    for (int i = 0; i < own_runs; i++) ((Run *)runs)[1 + first_run + i] = {expert, first + i * run_rows, first + count};
    if (expert == (int)blockDim.x - 1) runs[0] = first_run + own_runs;
    cursors[expert] = first;
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += blockDim.x) places[i] = atomicAdd(&cursors[chosen[i]], 1);
}

// Adds up each row's experts, the best first. The grid is (rows, width / 256).
extern "C" __global__ void __launch_bounds__(256)
combine(float *x, const int *rows, int width, const float *outputs, const int *places, const float *shares, int used) {
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= *rows || column >= width) return;
    float sum = 0;
    for (int i = row * used; i < (row + 1) * used; i++)
        sum = fmaf(shares[i], outputs[(u64)places[i] * width + column], sum);
    x[(u64)row * width + column] += sum;
}
