"""A federation across machines, on Flower: starting its services, and carrying messages over them."""
