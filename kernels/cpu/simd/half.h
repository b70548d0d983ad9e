// float16 and bfloat16, one value at a time, for any processor.
#pragma once

#include "runtime/base.h"

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_from_bfloat(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

INLINE float float_from_half(uint16_t half) {
    uint32_t size = half & 0x7fffu;
    // The exponents' biases are 112 apart. A subnormal half is a count of 2^-24.
    uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = bits_of_float((float)(int32_t)size * 0x1p-24f);
    return float_from_bits((size < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
}

// Rounds to the nearest, and ties to even. The value is NaN or within a half's range.
INLINE uint16_t half_from_float(float value) {
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000, size = bits_of_float(value) & 0x7fffffff;
    if (size > 0x7f800000) return sign | 0x7e00;
    // Beside 0.5 a float's last place is 2^-24, so the addition does the rounding.
    if (size < 113u << 23) return sign | (bits_of_float(float_from_bits(size) + 0.5f) - bits_of_float(0.5f));
    return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}
