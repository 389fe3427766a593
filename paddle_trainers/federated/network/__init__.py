"""A federation across machines, on Flower."""
