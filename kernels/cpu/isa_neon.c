// The kernels for every 64-bit Arm processor.
#if defined(__aarch64__)
#include "simd_neon.h"
#define OPERATIONS neon_operations
#include "operations.h"
#endif
