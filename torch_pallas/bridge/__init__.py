"""torch to JAX and back: the decorator, signatures, plans, custom ops and autograd."""
