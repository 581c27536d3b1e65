"""Fake quantization. Private: use the names that `torch_ops` exports."""
