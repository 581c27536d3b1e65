"""The replacements for each library whose modules `accelerate` knows.

The files that `match.py` lists have a function `find(cls)`, which returns the replacement for the
`forward` of a class, or None. The other files hold replacements that those share.
"""
