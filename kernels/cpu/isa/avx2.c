// The kernels for x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)
#define VECTORS "simd/avx2.h"
#define PAIR_SUMS 1

#include "isa/target.h"
BEGIN_TARGET("avx2,fma,f16c")
#include "attention/operations.h"
#include "isa/sets.h"
#include "matmul/operations.h"
#include "recurrent/operations.h"
#include "rows/operations.h"
#include "sampling/operations.h"

operation *const avx2_operations[OP_COUNT] = {
    MATMUL_OPERATIONS, ROW_OPERATIONS, ATTENTION_OPERATIONS, RECURRENT_OPERATIONS, SAMPLING_OPERATIONS};
END_TARGET
#endif
