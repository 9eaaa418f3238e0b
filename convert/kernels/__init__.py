"""numba kernels. Importing numba takes a while, so these modules are imported only when weights move."""
