"""The observing and learnable fake quantizers, which build on `torch.ao.quantization`."""
