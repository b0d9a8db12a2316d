"""Reads the command line."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from checked_nccl.cli.text import UsageError, say

USAGE_STATUS = 2
_COMMANDS = ("run", "status", "explain", "doctor")


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """Only the chosen command is imported, since `status` has to start quickly."""
    parser = argparse.ArgumentParser(
        prog="checked-nccl",
        description="Find mismatched and skipped collectives in PyTorch jobs.",
        allow_abbrev=False,
    )
    chosen = [name for name in argv[:1] if name in _COMMANDS]
    if not chosen:
        from importlib import metadata

        parser.add_argument("--version", action="version", version=metadata.version("checked_nccl"))
    commands = parser.add_subparsers(required=True, metavar=f"{{{','.join(_COMMANDS)}}}")
    for name in chosen or _COMMANDS:
        module = importlib.import_module(f"checked_nccl.cli.{name}")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    options = _parser(argv).parse_args(argv)
    try:
        status: int = options.main(options)
        sys.stdout.flush()
    except UsageError as error:
        say(f"error: {error}")
        return USAGE_STATUS
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `explain DIR | head`. Python flushes once more as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
