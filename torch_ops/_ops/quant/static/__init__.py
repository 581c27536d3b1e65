"""Fake quantization with scales and zero points that the caller gives."""
