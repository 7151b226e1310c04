"""Checked factorisations, tiling and iterative solvers."""
