"""Optimizers whose step is one pass over memory."""

from torch_ext.optim._adamw import AdamW, TransformersAdamW

AdamW.__module__ = TransformersAdamW.__module__ = __name__  # the name that pickles keep

__all__ = ["AdamW", "TransformersAdamW"]
