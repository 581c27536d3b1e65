"""Moves the norms and fake quantizers of an existing model to torch_ops's kernels.

`accelerate` (in `models.py`) takes each module that `candidates.py` picks through three steps:

1. `match.py` looks up a `Replacement` for the module's *stock* `forward`, which is the one that
   its library wrote. `libraries/` has the replacements for each library.
2. `verify.py` runs the stock `forward` and the replacement on a stateless `Sample` of the module,
   and compares their results.
3. `patch.py` installs the replacement on the module instance, and keeps it there when another
   library wraps or resets `forward`.

It then gives every other module to `fusion/`, whose replacements are patched in the same way.

A step that rules a module out returns a `SkipReason`. `report.py` asks the same three steps for the
current state of each module.
"""
