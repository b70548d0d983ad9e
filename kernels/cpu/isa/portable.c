// The kernels for any processor. Without vector registers to fill, unrolling them or having large tiles would do
// little but slow the build.
#define VECTORS "simd/portable.h"
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 1")
#endif
#define QUANT_TILE_ROWS 1
#define FLOAT_TILE_ROWS 2
#define ATTENTION_TILE_ROWS 2

#include "attention/operations.h"
#include "isa/sets.h"
#include "matmul/operations.h"
#include "recurrent/operations.h"
#include "rows/operations.h"
#include "sampling/operations.h"

operation *const portable_operations[OP_COUNT] = {
    MATMUL_OPERATIONS, ROW_OPERATIONS, ATTENTION_OPERATIONS, RECURRENT_OPERATIONS, SAMPLING_OPERATIONS};
