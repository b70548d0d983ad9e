// The kernels for 64-bit Arm with the dot product instructions.
#if defined(__aarch64__)
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define USE_DOTPROD
#include "simd/neon.h"
#define OPERATIONS neon_dotprod_operations
#include "isa/operations.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
