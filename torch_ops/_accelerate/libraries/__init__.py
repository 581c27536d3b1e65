"""The formulas for each library whose modules `accelerate` knows."""
