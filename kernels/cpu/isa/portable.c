// The kernels for any processor. Without vector registers to fill, unrolling them or having every size of tile would
// do little but slow the build.
#undef UNROLL
#define UNROLL _Pragma("GCC unroll 1")
#include "simd/portable.h"

#include "matmul/float_tile.h"
#undef EACH_FLOAT_TILE
#define EACH_FLOAT_TILE(X) X(1) X(3)
#define next_tile_rows(left) ((left) < 3 ? 1 : 3)

#define OPERATIONS portable_operations
#include "isa/operations.h"
