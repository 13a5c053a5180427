"""Write a model for one device, train it on many, and prove that it is the same run."""

import lazy_loader

# `__init__.pyi` lists the names. So the command starts its workers without an import of torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
