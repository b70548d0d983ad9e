// The matmul for 64-bit Arm with the dot product instructions.
#if defined(__aarch64__)
#define VECTORS "simd/neon.h"
#define USE_DOTPROD

// For GCC this target replaces the build's own -march, and a function is not inlined into one with fewer features. So
// it must come before the system's headers, whose intrinsics and fortified memcpy have to be inlined.
#if !defined(__clang__) && __ARM_ARCH < 9  // Armv9 always has the instructions.
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#include "isa/target.h"
#if defined(__clang__)
BEGIN_TARGET("dotprod")
#endif
#include "isa/sets.h"
#include "matmul/operations.h"

operation *const neon_dotprod_operations[OP_COUNT] = {MATMUL_OPERATIONS};
END_TARGET
#endif
