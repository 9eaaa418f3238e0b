"""The files that `release` writes beside the models."""
