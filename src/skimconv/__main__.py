"""`python -m skimconv` is the `skimconv` command."""

from skimconv.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
