"""Normalization. Private: use the names that `torch_ops` and `torch_ops.nn` export."""
