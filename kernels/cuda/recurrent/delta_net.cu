// The gated delta rule, whose formulas are in `Backend.delta_net`. It is compiled for each size of head, DIM.
//
//     out           float [rows][value heads][DIM]
//     qkv           float [rows][key heads of q, key heads of k, value heads of v][DIM]
//     gates         float [rows, gates_width], from its first b
//     state         float [slot][value head][DIM of v][DIM of k], which is each S transposed
//     query_starts  int [sequences + 1], each sequence's first row
//     source_slots  int [sequences], and target_slots int [rows], as in kernels/batch.py
//
// The columns of S do not depend on each other. Eight lanes keep one in registers, and take the rows in turn.
#include "runtime/common.cuh"
#include "rows/activations.cuh"

constexpr int COLUMN_LANES = 8;
constexpr int BLOCK_COLUMNS = 16;  // as in operations.py
constexpr int LANE_VALUES = DIM / COLUMN_LANES;

// A lane's share of DIM values: four neighbours in every 32.
struct Share {
    float values[LANE_VALUES];

    static INLINE int offset(int i) { return i * COLUMN_LANES + threadIdx.x % COLUMN_LANES * 4; }

    INLINE void load(const float *whole) {
        UNROLL for (int i = 0; i < LANE_VALUES; i += 4) {
            const float4 four = *(const float4 *)(whole + offset(i));
            values[i] = four.x;
            values[i + 1] = four.y;
            values[i + 2] = four.z;
            values[i + 3] = four.w;
        }
    }

    INLINE void store(float *whole) const {
        UNROLL for (int i = 0; i < LANE_VALUES; i += 4)
            *(float4 *)(whole + offset(i)) = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }

    // The dot product of the whole vectors. Its four sums run side by side, since the next row waits for it.
    INLINE float dot(const Share &other) const {
        float sums[4] = {};
        UNROLL for (int i = 0; i < LANE_VALUES; i++) sums[i % 4] = fmaf(values[i], other.values[i], sums[i % 4]);
        return warp_reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]), COLUMN_LANES);
    }
};

// What one column of S needs of a row.
struct RowInputs {
    Share q, k;
    float v, b, a;
    int target_slot;
};

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// The grid is (DIM / 16, value heads, any), and the blocks along its last dimension take the sequences in turn.
extern "C" __global__ void __launch_bounds__(128, 1)
delta_net(float *out, const float *qkv, int key_heads, int tiles_key_heads, const float *gates, int gates_width,
          const float *decay_rates, const float *decay_biases, float *state, const int *sequence_count,
          const int *query_starts, const int *source_slots, const int *target_slots) {
    const int column = blockIdx.x * BLOCK_COLUMNS + threadIdx.x / COLUMN_LANES;
    const int head = blockIdx.y;
    const int heads = gridDim.y;
    const int key_head = tiles_key_heads ? head % key_heads : head / (heads / key_heads);
    const float decay_rate = decay_rates[head];
    const float decay_bias = decay_biases[head];
    const auto column_in = [&](int slot) { return state + (((u64)slot * heads + head) * DIM + column) * DIM; };
    const auto load_row = [&](int row) {
        const float *row_qkv = qkv + (u64)row * (2 * key_heads + heads) * DIM;
        RowInputs inputs;
        inputs.q.load(row_qkv + key_head * DIM);
        inputs.k.load(row_qkv + (key_heads + key_head) * DIM);
        inputs.v = row_qkv[(2 * key_heads + head) * DIM + column];
        inputs.b = gates[(u64)row * gates_width + head];
        inputs.a = gates[(u64)row * gates_width + heads + head];
        inputs.target_slot = target_slots[row];
        return inputs;
    };

    for (int sequence = blockIdx.z; sequence < *sequence_count; sequence += gridDim.z) {
        const int first_row = query_starts[sequence];
        const int end_row = query_starts[sequence + 1];
        if (first_row == end_row) continue;
        Share s = {};
        if (source_slots[sequence] >= 0) s.load(column_in(source_slots[sequence]));
        RowInputs next = load_row(first_row);
        for (int row = first_row; row < end_row; row++) {
            const RowInputs now = next;
            if (row + 1 < end_row) next = load_row(row + 1);
            const float k_scale = 1 / sqrtf(now.k.dot(now.k) + 1e-6f);
            const float q_scale = 1 / sqrtf((now.q.dot(now.q) + 1e-6f) * DIM);
            const float decay = expf(decay_rate * softplus(now.a + decay_bias));
            const float recalled = s.dot(now.k) * (decay * k_scale);
            const float correction = (now.v - recalled) * (activated(SIGMOID, now.b) * k_scale);
            UNROLL for (int i = 0; i < LANE_VALUES; i++)
                s.values[i] = fmaf(now.k.values[i], correction, s.values[i] * decay);
            const float output = s.dot(now.q) * q_scale;
            if (threadIdx.x % COLUMN_LANES == 0) out[((u64)row * heads + head) * DIM + column] = output;
            if (now.target_slot >= 0) s.store(column_in(now.target_slot));
        }
    }
}
