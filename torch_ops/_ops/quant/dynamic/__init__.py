"""Fake quantization with scales that are derived from the input."""
