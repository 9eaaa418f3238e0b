"""The checks of `verify`. Each yields the problems that it finds."""
