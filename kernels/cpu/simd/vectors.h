// The vectors of the instruction set that is being compiled, from the header that its file in isa/ names as VECTORS.
// simd/portable.h defines what each function does.
#pragma once

#include "simd/traits.h"
#include VECTORS

#ifndef PIN  // Hints for the compiler, which only simd/x86_256.h needs.
#define PIN(value) (void)0
#define SPILL(variable) (void)0
#define FREE_REGISTERS() (void)0
#endif
