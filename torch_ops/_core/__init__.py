"""What the families of ops share: the native libraries, routing, and torch's modes."""
