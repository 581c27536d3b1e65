"""Works with modules that other libraries have wrapped, sharded, offloaded or changed.

Nothing in this package knows about quantization.
"""
