// A causal convolution of each column by itself.
//
//     out           float [rows, width]
//     x             float [rows, x_width], from the first column that is convolved
//     taps          float [tap_count, width]. The last is the current row's
//     state         float [slot][tap_count - 1][width], the latest inputs, oldest first
//     owners        int [rows], each row's sequence
//     query_starts  int [sequences + 1], each sequence's first row
//     source_slots  int [sequences], and target_slots int [rows], as in kernels/batch.py
//
// Most rows need no state, and are done side by side. A sequence may write to the slot that it starts from, so one
// thread does all that touches a column's state: the sequence's first few rows, and every target.
#include "runtime/common.cuh"
#include "rows/activations.cuh"

constexpr int MAX_TAPS = 8;  // as in kernels/tensors.py

// One column of one sequence's inputs, with those before its first row.
struct ColumnInputs {
    const float *x;
    int x_width, first_row;
    float earlier[MAX_TAPS - 1];  // the latest first

    INLINE float at(int row) const {
        if (row >= first_row) return x[(u64)row * x_width];
        float value = 0;
        UNROLL for (int i = 0; i < MAX_TAPS - 1; i++)
            if (row == first_row - 1 - i) value = earlier[i];
        return value;
    }
};

// A thread takes one column of `block_rows` rows. The grid is (rows / block_rows, width / 128).
extern "C" __global__ void __launch_bounds__(128)
convolve(float *out, const int *row_count, int block_rows, int width, const float *x, int x_width, const float *taps,
         int tap_count, int activation, float *state, const int *owners, const int *query_starts,
         const int *source_slots, const int *target_slots) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    const int kept = tap_count - 1;
    const auto state_of = [&](int slot, int index) -> float & {
        return state[((u64)slot * kept + index) * width + column];
    };
    const auto convolve_row = [&](const ColumnInputs &inputs, int row) {
        float sum = 0;
        for (int i = 0; i < tap_count; i++) sum = fmaf(taps[i * width + column], inputs.at(row - kept + i), sum);
        out[(u64)row * width + column] = activated(activation, sum);
    };

    const int end = min((int)(blockIdx.x + 1) * block_rows, *row_count);
    for (int row = blockIdx.x * block_rows; row < end; row++) {
        const int sequence = owners[row];
        ColumnInputs inputs = {x + column, x_width, query_starts[sequence], {}};
        if (row >= inputs.first_row + kept) convolve_row(inputs, row);
        if (row != inputs.first_row) continue;

        const int source = source_slots[sequence];
        UNROLL for (int i = 0; i < MAX_TAPS - 1; i++)
            if (source >= 0 && i < kept) inputs.earlier[i] = state_of(source, kept - 1 - i);
        const int end_row = query_starts[sequence + 1];
        for (int early = row; early < min(row + kept, end_row); early++) convolve_row(inputs, early);
        for (int saved = row; saved < end_row; saved++) {
            const int target = target_slots[saved];
            for (int i = 0; target >= 0 && i < kept; i++) state_of(target, i) = inputs.at(saved + 1 - kept + i);
        }
    }
}
