"""Code written in a notebook, made to work in worker processes. Start with `%load_ext nbsafe`."""

__version__ = "0.1.0"
