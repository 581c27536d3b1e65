"""The ops, in one folder for each family.

The families use the same file names. `functional.py` and `modules.py` hold the public interface,
and `checks.py` validates its arguments. `op.py` describes a call to the router, and `passes.py`
allocates the results and launches the kernels. `reference.py` defines the op in plain torch
operations, which the tests compare with and which run wherever no kernel can.
"""
