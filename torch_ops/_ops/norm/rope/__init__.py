"""The RMS norm that is followed by a rotary position embedding."""
