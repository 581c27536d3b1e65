"""Drop-in replacements for `torch.nn` modules."""

from torch_ops.norm.modules import LayerNorm

__all__ = ["LayerNorm"]
