"""The commands of `python -m torch_ops`."""
