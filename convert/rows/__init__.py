"""Tensors as rows: the runs that work is done in, and the interpreter of repackers."""
