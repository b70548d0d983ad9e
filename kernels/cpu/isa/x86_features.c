// Asks the processor directly, since not every compiler's __builtin_cpu_supports knows of AVX-VNNI.
#if defined(__x86_64__)
#include "isa/x86_features.h"

#include <cpuid.h>

struct x86_features read_x86_features(void) {
    struct x86_features x = {0};
    uint32_t eax, ebx, ecx, edx;
    if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(x.saved_state), "=d"(edx) : "c"(0));
    if (__get_cpuid_count(7, 0, &eax, &x.leaf7_ebx, &x.leaf7_ecx, &edx) && eax >= 1)
        __get_cpuid_count(7, 1, &x.leaf7_1_eax, &ebx, &ecx, &edx);
    return x;
}
#endif
