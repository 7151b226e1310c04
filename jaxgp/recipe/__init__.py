"""The default GP for a table, which `jaxgp.estimators` and the command share.

`kernels` has the candidates, `relevance` learns a scale for each input, and `choice` picks the
kernel and the noise by leaving one row out. `solution` then fits all the rows.

It is written in NumPy, as a whole fit takes less time than JAX needs to compile for one size of
table. `Solution.posterior` gives the same GP as one of jaxgp's own.
"""
