"""The papers' experiments, one module each. `jaxgp run` finds them by name.

`task = "some-name"` runs the module `some_name`, which has

- a docstring whose first line says what the task does;
- `Config`, a subclass of `jaxgp.runner.schema.Study`;
- `run(config, run)`, which writes its results to a `jaxgp.runner.folder.Run`.

Importing a task must not import JAX: take it from `jaxgp.runner.lazy`. Modules whose names start
with an underscore are helpers, not tasks.
"""
