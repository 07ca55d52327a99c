"""``python -m kpnn2_pyg``."""

from kpnn2_pyg.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
