// The instruction sets. Each NAME.c here states its traits (simd/traits.h), and compiles the kernels for them into
// a table of operations. A set omits the operations that it would not speed up, and sets.c takes those from a
// narrower set.
#pragma once

#include "runtime/device.h"

extern operation *const avx512_vnni_operations[], *const avx_vnni_operations[], *const avx2_operations[],
    *const neon_dotprod_operations[], *const neon_operations[], *const portable_operations[];

// Whether two whole tables give the same bits on this processor, for a sample of matmuls and of attention.
bool sets_agree(operation *const one[OP_COUNT], operation *const other[OP_COUNT]);
