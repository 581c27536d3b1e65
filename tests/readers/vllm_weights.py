"""Decodes the parameters of a quantized layer of vLLM to the weight that its kernel multiplies by.

This is written from the formats' definitions, and shares no code with `qat.export`.
"""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _fields(packed, bits):
    """Reads each row as a stream of unsigned numbers of so many bits, with the lowest bit first."""
    stream = (packed.contiguous().view(torch.uint8)[..., None] >> torch.arange(8).byte()) & 1
    digits = stream.flatten(-2).unfold(-1, bits, bits)
    return sum(digits[..., place].int() << place for place in range(bits))


def _spread(scales, codes, is_tiled):
    """Repeats each scale for all the codes that it serves."""
    if is_tiled:
        scales = scales.repeat_interleave(128, -2)[..., : codes.shape[-2], :]
        return scales.repeat_interleave(128, -1)[..., : codes.shape[-1]]
    return scales.repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)


def decode(parts, bits, is_tiled):
    """Returns the values of one weight, or of a stack of experts.

    `parts` has the parameters by the ends of their names, such as "_scale". `bits` is the width of
    the codes if they are integers in words of 32 bits.
    """
    codes = parts.get("_packed", parts.get(""))
    scales = parts.get("_scale", parts.get("_scale_inv"))
    scales = 2.0 ** (scales.double() - 127) if scales.dtype is torch.uint8 else scales.double()
    if codes.dtype is torch.uint8:
        nibbles = _fields(codes, 4)
        codes = _E2M1[nibbles & 7] * (1 - 2 * (nibbles >> 3))
    elif codes.dtype is torch.int32:
        codes = _fields(codes, bits)
        if "_zero_point" in parts:
            zeros = _fields(parts["_zero_point"].mT, bits).mT[..., : codes.shape[-2], :]
            codes = codes - _spread(zeros, codes, is_tiled)
        else:
            codes = codes - 2 ** (bits - 1)
    if (divisors := parts.get("_global_scale")) is not None:
        # Of the scales of the layers that it has fused, vLLM keeps the largest, or the gate's.
        is_stack = codes.ndim == 3
        scales /= divisors.view(len(codes), -1)[:, :1, None] if is_stack else divisors.max()
    return codes.double() * _spread(scales, codes, is_tiled)
