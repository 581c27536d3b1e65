"""Drop-in replacements for `torch.nn` modules."""

from torch_ops.norm.modules import LayerNorm, LayerNorm2d, RMSNorm

__all__ = ["LayerNorm", "LayerNorm2d", "RMSNorm"]
