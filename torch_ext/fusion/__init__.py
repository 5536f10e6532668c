"""Internal: rewrites models to use our operators."""
