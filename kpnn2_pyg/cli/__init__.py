"""The ``kpnn2-pyg`` command: arguments in, files out."""

from kpnn2_pyg.cli.main import main

__all__ = ["main"]
