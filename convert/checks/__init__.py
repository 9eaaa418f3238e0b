"""What `verify` and `evaluate` measure. A check yields the problems that it finds."""
