"""Fake quantization whose scales come from the input itself."""
