// The vectors of the instruction set that is being compiled. simd/portable.h defines what each function does.
#pragma once

#include "simd/traits.h"
#include VECTORS

#ifndef PIN  // Hints for the compiler, which only simd/avx2.h needs.
#define PIN(value) (void)0
#define SPILL(variable) (void)0
#define FREE_REGISTERS() (void)0
#endif
