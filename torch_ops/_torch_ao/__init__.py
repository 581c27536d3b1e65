"""The observing and learnable fake quantizers, which build on `torch.ao.quantization`.

Only `modules` and `learnable` import torch.ao, which is deprecated. The other files name its
classes in annotations alone, and also accept the copies of those classes that torchao has.

In this package a *switch* is a one-element buffer such as `observer_enabled`, and the *qparams* are
a scale and a zero point. Switches stay on the device, where the kernels read them.
"""
