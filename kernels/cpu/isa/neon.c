// The kernels for every 64-bit Arm processor.
#if defined(__aarch64__)
#include "simd/neon.h"
#define OPERATIONS neon_operations
#include "isa/operations.h"
#endif
