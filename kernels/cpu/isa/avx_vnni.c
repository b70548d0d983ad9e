// The matmul for x86-64 with AVX-VNNI.
#if defined(__x86_64__) && !defined(TREADLE_NO_AVX_VNNI)
#define VNNI_ENCODING "vex"
#define OPERATIONS avx_vnni_operations
#include "isa/vnni_operations.h"
#endif
