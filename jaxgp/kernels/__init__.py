"""The kernel contract, and the classic, finite-width and infinite-width kernels."""
