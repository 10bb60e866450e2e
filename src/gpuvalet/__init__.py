"""gpuvalet: one command, `gpu`, for people who share a GPU machine.

The command line, its JSON and the configuration are the stable interface. Of the Python names, only those in
`__all__` are public.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
