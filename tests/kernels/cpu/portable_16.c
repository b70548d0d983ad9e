// The AVX-512 kernels' code, tiles and layout over plain C vectors of 16 lanes, so that any processor can test them.
#define VECTORS "simd/portable.h"
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 1")
#endif
// Inlining every tile for every format gives the same bits, and takes a minute longer to compile.
#include "runtime/base.h"
#undef INLINE
#define INLINE static inline
#include "isa/avx512_traits.h"

#include "attention/operations.h"
#include "matmul/operations.h"
#include "recurrent/operations.h"

operation *const portable_16_operations[OP_COUNT] = {MATMUL_OPERATIONS, ATTENTION_OPERATIONS, RECURRENT_OPERATIONS};
