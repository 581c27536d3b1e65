"""Times torch_ops beside a memory copy and its peers: `python -m benchmarks --help`."""
