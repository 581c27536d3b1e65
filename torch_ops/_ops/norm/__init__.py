"""The layer and RMS norms, and what the gated and group norms share with them."""
