"""The formats from their definitions, one value at a time. It shares no code with the library."""

import math

import torch
from numpy import float32

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def e4m3_values(dtype):
    fnuz = dtype == torch.float8_e4m3fnuz
    bias, nans = (8, [0x80]) if fnuz else (7, [0x7F, 0xFF])

    def value(byte):
        exponent, mantissa = byte >> 3 & 15, (byte & 7) / 8
        magnitude = (1 + mantissa) * 2.0 ** (exponent - bias) if exponent else mantissa * 2.0 ** (1 - bias)
        return math.nan if byte in nans else -magnitude if byte & 0x80 else magnitude

    return [value(byte) for byte in range(256)]


def _nearest(value, magnitudes):
    """The code of the nearest magnitude, the even one on a tie, with the sign above it."""
    code = min(range(len(magnitudes)), key=lambda i: (abs(abs(float(value)) - magnitudes[i]), i % 2))
    return code | (1 << (len(magnitudes) - 1).bit_length() if math.copysign(1, value) < 0 else 0)


def nvfp4(rows):
    """The codes, the scale bytes and the global scale."""
    magnitudes, one = e4m3_values(torch.float8_e4m3fn)[:0x7F], float32(1)
    g = float32(2688) / max(abs(rows).max(), float32(1e-12))
    codes, scales = [], []
    for block in rows.reshape(-1, 16):
        scales.append(_nearest(g * (abs(block).max() * float32(1 / 6)), magnitudes))
        multiplier = one / (float32(magnitudes[scales[-1]]) * (one / g)) if scales[-1] else float32(0)
        codes += [_nearest(value * multiplier, E2M1[:8]) for value in block]
    return codes, scales, g


def fp8(values, by_reciprocal):
    """The fn bytes and the scale of values that share one."""
    magnitudes = e4m3_values(torch.float8_e4m3fn)[:0x7F]
    s = max(abs(values).max(), float32(1e-10)) / float32(448)
    scaled = values * (float32(1) / s) if by_reciprocal else values / s
    return [_nearest(value, magnitudes) for value in scaled.flatten()], s


# The exponent of the largest code, and the mantissas from which `even` and `rceil` round up.
MX_RULES = {"mxfp4": (2, 1.75, 1.5), "mxfp8": (8, 1.9375, 1.75)}


def mx(rows, format, scale_rule, searches=False):
    """The codes and the scale bytes."""
    magnitudes = E2M1[:8] if format == "mxfp4" else e4m3_values(torch.float8_e4m3fn)[:0x7F]
    top, even_from, rceil_over = MX_RULES[format]

    def scaled(block, byte):
        return [math.copysign(min(abs(x) * 2.0 ** (127 - byte), magnitudes[-1]), x) for x in block]

    def error(block, byte):
        rounded = [magnitudes[_nearest(abs(x), magnitudes)] for x in scaled(block, byte)]
        return sum((y * 2.0 ** (byte - 127) - abs(x)) ** 2 for x, y in zip(block, rounded, strict=True))

    codes, scales = [], []
    for block in rows.reshape(-1, 32).tolist():
        fraction, exponent = math.frexp(max(map(abs, block)))
        steps = {"floor": False, "even": 2 * fraction >= even_from, "rceil": 2 * fraction > rceil_over}
        byte = max(127 + exponent - 1 - top + steps[scale_rule], 0) if fraction else 0
        if searches:
            byte = min((byte, max(byte - 1, 0), byte + 1), key=lambda each: error(block, each))
        scales.append(byte)
        codes += [_nearest(x, magnitudes) for x in scaled(block, byte)]
    return codes, scales


def scale_offset(layout, row, column, columns):
    """Where a scale lies in a tiled layout, as FlashInfer and vLLM define it."""
    tiles, p = -(-columns // 4), row % 128
    if layout == "8x4":
        return (row // 8 * tiles + column // 4) * 32 + row % 8 * 4 + column % 4
    within = p // 16 * 16 + p // 4 % 4 * 128 + p % 4 * 4 if layout == "sm103" else p % 32 * 16 + p // 32 * 4
    return (row // 128 * tiles + column // 4) * 512 + within + column % 4


def shuffled_row(row):
    return row // 32 * 32 + 8 * (row % 4) + row % 32 // 4
