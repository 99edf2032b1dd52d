"""Random bits, and distributions made from them."""
