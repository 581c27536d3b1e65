"""Trains one small quantized transformer on torch's ops and on ours, and compares them."""
