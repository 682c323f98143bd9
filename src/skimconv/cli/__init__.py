"""The `skimconv` command.

A command is a module with `add_arguments(parser)` and `run(args, console)`, listed in `_COMMANDS`.
The first line of its docstring is its help.
"""

import argparse
import io
import sys
from collections.abc import Sequence

from rich.console import Console

import skimconv as sc
from skimconv.cli import demo, info, profile, stream
from skimconv.cli.errors import CommandError
from skimconv.core.failure import KernelError

_COMMANDS = {"demo": demo, "profile": profile, "stream": stream, "info": info}
_INTERRUPTED = 130  # The shell's status for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Such as a pipe on Windows.
    # File names are printed, and may hold brackets and colons: none of it is markup.
    console = Console(markup=False, emoji=False, highlight=False)
    try:
        _COMMANDS[args.command].run(args, console)
    except CommandError as error:
        return _failed(error)
    except RuntimeError as error:
        if not isinstance(error.__cause__, KernelError):  # as the demo gets, which forces kernels
            raise
        return _failed(error.__cause__)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _failed(error: Exception) -> int:
    print("skimconv: error:", *str(error).splitlines(), file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="skimconv", description="Convolutions for PyTorch that skip work."
    )
    parser.add_argument("--version", action="version", version=f"skimconv {sc.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser
