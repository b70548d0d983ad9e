// Views of a buffer's columns.
#pragma once

#include "runtime/base.h"

// The first value of one run of one row.
INLINE float *run_of(const struct columns *columns, int row, int run) {
    return columns->data + (size_t)row * columns->row_stride + run * columns->run_stride;
}
