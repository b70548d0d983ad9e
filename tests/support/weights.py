"""Random weights in every format, as a GGUF file would hold them."""

import gguf
import numpy as np

# Where each block keeps its float16 scales, and a size for them that makes the weights about 1.
_SCALES = {
    "Q8_0": {0: 1 / 74},
    "Q4_0": {0: 1 / 4.6},
    "Q4_1": {0: 1 / 12, 2: 0.7},
    "Q5_0": {0: 1 / 9},
    "Q5_1": {0: 1 / 25, 2: 0.7},
    "Q2_K": {80: 1 / 23, 82: 1 / 12},
    "Q3_K": {108: 1 / 43},
    "Q4_K": {0: 1 / 300, 2: 1 / 40},
    "Q5_K": {0: 1 / 600, 2: 1 / 40},
    "Q6_K": {208: 1 / 1400},
    "IQ4_NL": {0: 1 / 68},
    "IQ4_XS": {0: 1 / 1260},
    "MXFP4": {},  # Its scale is one byte e, for 2^(e - 128).
    "IQ1_S": {0: 1 / 7.5},
    "IQ1_M": {},  # Its float16 is spread over four words.
    "IQ2_XXS": {0: 1 / 53},
    "IQ2_XS": {0: 1 / 56},
    "IQ2_S": {0: 1 / 58},
    "IQ3_XXS": {0: 1 / 150},
    "IQ3_S": {0: 1 / 145},
    "TQ1_0": {52: 1 / 0.82},
    "TQ2_0": {64: 1 / 1.22},
    "NVFP4": {},  # Its scales are four 8-bit floats. It has no kernel.
}


def block_columns(format):
    """Return how many weights one block of a format holds."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0]


def random_blocks(rng, format, rows, columns, byte=None):
    """Return the bytes of a random [rows, columns] matrix in a format.

    Random bytes are valid blocks, and reach values that a quantiser never writes. `byte` repeats one instead.
    """
    kind = gguf.GGMLQuantizationType[format]
    if format not in _SCALES:
        weights = rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        return gguf.quants.quantize(weights, kind).view(np.uint8).ravel()
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * columns // block_weights, block_bytes), np.uint8)
    if byte is not None:
        blocks[:] = byte

    def float16_scales(scale):
        scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1)) * scale
        return (scales / columns**0.5).astype("<f2")

    for offset, scale in _SCALES[format].items():
        blocks[:, offset : offset + 2] = float16_scales(scale).view(np.uint8)
    if format == "IQ1_M":  # The top 4 bits of each of the last four 16-bit words, from the lowest to the highest.
        nibbles = float16_scales(1 / 7.5).view("<u2") >> np.array([0, 4, 8, 12]) & 0x0F
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | nibbles << 4
    if format == "NVFP4":  # The exponent has a bias of 7, and lies above 3 bits of mantissa.
        blocks[:, :4] = round(8 * (7 - np.log2(3 * columns**0.5))) + rng.integers(-2, 3, (len(blocks), 4))
    if format == "MXFP4":
        blocks[:, 0] = round(128 - np.log2(8 * columns**0.5)) + rng.integers(-1, 2, len(blocks))
    return blocks.ravel()


def exact_in_int8(rng, rows, columns, spread=127):
    """Return activations [rows, columns] that lose nothing to quantising, in blocks of 32 or of 256."""
    values = rng.integers(-spread, spread + 1, (rows, columns)).astype(np.float32)
    values[:, ::32] = 127
    scales = 2.0 ** rng.integers(-9, -5, (rows, -(-columns // 256)))
    return (values * scales.repeat(256, axis=1)[:, :columns]).astype(np.float32)
