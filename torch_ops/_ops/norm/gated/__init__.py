"""The RMS norm that is multiplied by an activated gate."""
