"""The ops, by family. Each has a reference, passes on the kernels, functions and modules."""
