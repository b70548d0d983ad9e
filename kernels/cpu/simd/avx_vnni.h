// The vectors of portable.h, in AVX2 with AVX-VNNI.
//
// VNNI's two instructions are inline assembly, and the compiler is told only of AVX2. So a plain AVX2 processor lacks
// only those two, and the tests can run this very code on such a processor.
#pragma once

#include "simd/x86_256.h"

INLINE vint i_dot(vint sum, vbytes weights, vbytes inputs) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
}

INLINE vint i_dot_int16(vint sum, vint a, vint b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
