// The matmul for x86-64 with AVX512-VNNI, on 256-bit vectors.
#if defined(__x86_64__) && !defined(TREADLE_NO_AVX512_VNNI)
#define VNNI_ENCODING "evex"
#define OPERATIONS avx512_vnni_operations
#include "isa/vnni_operations.h"
#endif
