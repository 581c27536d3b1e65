"""The reports of `python -m torch_ops`."""
