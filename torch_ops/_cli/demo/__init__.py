"""Trains one small transformer on torch's ops and on ours, and then for a 4-bit format."""
