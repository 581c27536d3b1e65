"""`python -m torch_ops demo`: trains a small transformer with torch's ops, ours, and 4-bit QAT."""
