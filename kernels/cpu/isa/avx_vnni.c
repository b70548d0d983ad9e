// The matmul for x86-64 with AVX-VNNI, on 256-bit vectors.
#if defined(__x86_64__) && !defined(TREADLE_NO_AVX_VNNI)
#define VECTORS "simd/avx_vnni.h"
#define UNSIGNED_WEIGHTS 1
#define INT16_DOTS 1

#include "isa/target.h"
BEGIN_TARGET("avx2,fma,f16c")
#include "isa/sets.h"
#include "matmul/operations.h"

operation *const avx_vnni_operations[OP_COUNT] = {MATMUL_OPERATIONS};
END_TARGET
#endif
