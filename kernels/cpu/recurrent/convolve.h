// A short causal convolution of each column by itself. A state slot is the latest inputs, [taps - 1][columns].
#pragma once

#include "recurrent/state.h"
#include "rows/activations.h"
#include "rows/columns.h"
#include "runtime/device.h"

enum { MAX_TAPS = 8, CONVOLUTION_TASK_COLUMNS = 512 };

// A task of the pool: some columns of one sequence, through all of its rows.
static void convolve_columns(const void *context, int index) {
    const struct convolve_op op = *(const struct convolve_op *)context;
    const int width = op.out.width;
    const int pieces = divide_up(width, CONVOLUTION_TASK_COLUMNS);
    const int sequence = index / pieces;
    const int first = index % pieces * CONVOLUTION_TASK_COLUMNS;
    const int columns = min_int(CONVOLUTION_TASK_COLUMNS, width - first);
    const int kept = op.state.width / width;  // of the latest inputs

    // The source is copied, since it may also be a target.
    float before[MAX_TAPS - 1][CONVOLUTION_TASK_COLUMNS];
    const float *inputs[MAX_TAPS];  // that the taps meet, the oldest first
    const float *source = state_at(&op.state, op.batch.source_slots[sequence], first);
    for (int i = 0; i < kept; i++) {
        if (source) memcpy(before[i], source + i * width, columns * sizeof(float));
        else memset(before[i], 0, columns * sizeof(float));
        inputs[i] = before[i];
    }

    for (int row = op.batch.starts[sequence]; row < op.batch.starts[sequence + 1]; row++) {
        inputs[kept] = run_of(&op.x, row, 0) + first;
        float *out = op.out.data + (size_t)row * width + first;
        for (int column = 0; column < columns; column += LANES) {
            const int left = columns - column;
            vfloat sum = f_all(0.0f);
            for (int i = 0; i <= kept; i++)
                sum = f_fma(f_load_some(op.taps + i * width + first + column, left, 0),
                            f_load_some(inputs[i] + column, left, 0), sum);
            f_store_some(out + column, left, f_activate(op.activation, sum));
        }
        for (int i = 0; i < kept; i++) inputs[i] = inputs[i + 1];
        float *target = state_at(&op.state, op.batch.target_slots[row], first);
        for (int i = 0; target && i < kept; i++) memcpy(target + i * width, inputs[i], columns * sizeof(float));
    }
}

static bool run_convolve(struct device *device, const void *args) {
    const struct convolve_op *op = args;
    const int pieces = divide_up(op->out.width, CONVOLUTION_TASK_COLUMNS);
    pool_for(device->pool, *op->batch.sequences * pieces, convolve_columns, op);
    return true;
}
