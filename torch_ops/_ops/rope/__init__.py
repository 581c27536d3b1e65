"""The rotary position embedding (RoPE)."""
