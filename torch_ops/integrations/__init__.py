"""`accelerate`, `restore` and `report`."""
