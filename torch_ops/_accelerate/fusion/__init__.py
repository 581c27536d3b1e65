"""Fuses the statements around a norm, an activation or RoPE, in a module's own `forward`.

`block.py` gives such a module a copy of its `forward` in which a few expressions are replaced by
calls of a `Fuser` (`runtime.py`). Those calls return `Deferred` values (`deferred.py`), which only
note their operands. When the result is needed, one kernel computes all that has been noted. If the
operands are unusual, or someone watches a module, the calls evaluate the stock expressions instead.

`analysis.py` makes the copy in four steps:

1. `source.py` reads the function's syntax tree, and checks it against the running bytecode.
2. `roles.py` looks up what each call in it refers to: a norm, an activation, and so on.
3. `flow.py` follows the values through the function, and decides where deferring one is both useful
   and safe. `syntax.py` recognizes the expressions, `statements.py` handles the statements, and
   `values.py` has the state of this analysis.
4. `source.py` compiles the changed tree.

The arithmetic between the modules is the model's own, so it needs no verification. Activations and
RoPE functions are verified when they are first met, in `activations.py` and `rotations.py`.
"""
