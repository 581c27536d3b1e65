"""The layer and RMS norms, and the code that the gated and group norms share with them."""
