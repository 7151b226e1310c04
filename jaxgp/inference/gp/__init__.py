"""The posterior of a GP with any kernel, and the solvers that it can hold."""
