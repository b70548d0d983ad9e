// Matmul, attention and recurrent layers for x86-64 with AVX-512 and VNNI, on 512-bit vectors.
#if defined(__x86_64__) && !defined(TREADLE_NO_AVX512_VNNI)
#define VECTORS "simd/avx512.h"
#define WORD_TABLES 1
#include "isa/avx512_traits.h"

#include "isa/target.h"
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "attention/operations.h"
#include "isa/sets.h"
#include "matmul/operations.h"
#include "recurrent/operations.h"

operation *const avx512_vnni_operations[OP_COUNT] = {MATMUL_OPERATIONS, ATTENTION_OPERATIONS, RECURRENT_OPERATIONS};
END_TARGET
#endif
