// The matmul for 64-bit Arm with the dot product instructions.
#if defined(__aarch64__)
#define VECTORS "simd/neon.h"
#define USE_DOTPROD

#include "isa/target.h"
#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "isa/sets.h"
#include "matmul/operations.h"

operation *const neon_dotprod_operations[OP_COUNT] = {MATMUL_OPERATIONS};
END_TARGET
#endif
