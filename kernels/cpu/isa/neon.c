// The kernels for every 64-bit Arm processor.
#if defined(__aarch64__)
#define VECTORS "simd/neon.h"

#include "attention/operations.h"
#include "isa/sets.h"
#include "matmul/operations.h"
#include "sampling/operations.h"

operation *const neon_operations[OP_COUNT] = {MATMUL_OPERATIONS, ATTENTION_OPERATIONS, SAMPLING_OPERATIONS};
#endif
