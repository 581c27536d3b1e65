"""What all ops share: loading the native libraries, and routing a call in each of torch's modes.

Nothing here knows a particular family of ops.
"""
