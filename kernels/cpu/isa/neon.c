// The kernels for every 64-bit Arm processor.
#if defined(__aarch64__)
#define VECTORS "simd/neon.h"

#include "attention/operations.h"
#include "isa/sets.h"
#include "matmul/operations.h"
#include "recurrent/operations.h"
#include "rows/operations.h"
#include "sampling/operations.h"

operation *const neon_operations[OP_COUNT] = {
    MATMUL_OPERATIONS, ROW_OPERATIONS, ATTENTION_OPERATIONS, RECURRENT_OPERATIONS, SAMPLING_OPERATIONS};
#endif
