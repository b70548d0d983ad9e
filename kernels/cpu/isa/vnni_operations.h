// The operations that multiply by quantised weights, with VNNI, as the table named OPERATIONS. The rest are AVX2's.
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#pragma GCC diagnostic ignored "-Wunused-function"  // these headers hold other operations too
#include "simd/avx_vnni.h"
#include "matmul/experts.h"
#include "matmul/project.h"

operation *const OPERATIONS[OP_COUNT] = {[OP_PROJECT] = run_project, [OP_EXPERTS] = run_experts};

#if defined(__clang__)
#pragma clang attribute pop
#endif
