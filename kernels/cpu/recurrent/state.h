// State slots. `ForwardBatch` in kernels/batch.py says which are read and written.
#pragma once

#include "runtime/base.h"

// The values of a slot from `offset` on, or NULL for the slot -1.
INLINE float *state_at(const struct state *state, int slot, size_t offset) {
    return slot < 0 ? NULL : state->data + (size_t)slot * state->width + offset;
}
