"""Internal: one module an operator, with its function, fake, backward and autocast rule."""
