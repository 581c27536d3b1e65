"""Fake quantization, which rounds a tensor to a few bits and returns it in its own dtype.

A code is the integer or small float that stands for an element. Qparams are the scale and the zero
point that map codes to values. In `static/` the caller gives the qparams, and in `dynamic/` they
are derived from the input.
"""
