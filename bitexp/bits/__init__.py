"""Packed bit vectors and the mathematics on them."""
