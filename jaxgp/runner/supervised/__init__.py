"""The `regression` and `classification` tasks, and `jaxgp predict`."""
