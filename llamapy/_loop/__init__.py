"""The one generation loop: a driver thread steps a scheduler, which batches jobs over a shared cache."""
