"""A residual add whose other term is multiplied by a gate."""
