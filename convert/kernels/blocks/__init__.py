"""Encoders for Q4_0 to Q6_K. One search serves them all; a type is a grid for it, and a layout of the result."""
