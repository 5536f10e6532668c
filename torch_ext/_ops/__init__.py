"""A module for each operator, with its record and its function. See op.py and run.py."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # a record takes effect by being defined
    importlib.import_module(f"{__name__}.{_module.name}")
