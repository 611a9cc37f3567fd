"""pypace on JAX arrays. `route` is the way in."""
