"""Adds a 1 from every core of the TPU, across all its hosts."""

import jax

ones = jax.numpy.ones(jax.local_device_count())
totals = jax.pmap(lambda one: jax.lax.psum(one, "cores"), axis_name="cores")(ones)
print(f"host {jax.process_index()} counts {totals[0]:.0f} cores")
