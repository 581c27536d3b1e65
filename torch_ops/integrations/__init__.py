"""`accelerate`, and a file for each library whose modules it knows."""
