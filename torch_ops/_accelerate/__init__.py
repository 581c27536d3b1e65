"""`accelerate`, `restore` and `report`, which move the modules of a model to our kernels."""
