"""The benchmark of torch_ops. Run `python -m benchmarks --help` for its options.

These words are used throughout:

- A *case* is one op with a shape, dtypes and a layout.
- A *job* is one whole model with its input.
- A *contender* is one implementation of a case or a job. The *peers* are the contenders that are
  not ours.
- A *step* is a forward pass and a backward pass.
- The *floor* is the measured time of plain memory traffic that moves as many bytes as the op.
- A *stock* model is one that torch_ops has not changed.
"""
