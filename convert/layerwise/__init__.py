"""A checkpoint run in transformers one layer at a time. Only this package imports torch to compute."""
