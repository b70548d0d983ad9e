// The kernels for any processor. Without vector registers to fill, unrolling them would only slow the build.
#undef UNROLL
#define UNROLL
#include "simd_portable.h"
#define OPERATIONS portable_operations
#include "operations.h"
