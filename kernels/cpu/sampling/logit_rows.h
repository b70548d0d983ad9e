// Access to the rows of a `struct logits`, which every sampling operation shares.
#pragma once

#include "runtime/device.h"
#include "simd/vector_math.h"

// The logits [width] of the operation's row number `index`.
INLINE float *logit_row(const struct logits *logits, int index) {
    return logits->data + (size_t)logits->rows[index] * logits->width;
}

// The eight logits from `first` on, padded with -inf beyond the row's end.
INLINE vfloat load_logits(const float *row, int width, int first) {
    return f_load_some(row + first, width - first, -INFINITY);
}

// Defines run_NAME, which shares the rows of a NAME_op among the threads and calls NAME_row for each.
#define DEFINE_ROW_OPERATION(name)                                                                \
    static bool run_##name(struct device *device, const void *args) {                             \
        pool_for(device->pool, ((const struct name##_op *)args)->logits.count, name##_row, args); \
        return true;                                                                              \
    }
