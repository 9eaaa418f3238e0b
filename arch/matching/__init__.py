"""Matching a checkpoint's tensors to those that its family needs."""
