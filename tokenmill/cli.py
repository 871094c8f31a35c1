"""Parses the command line, and turns errors into messages and exit statuses."""

import argparse
import atexit
import gc
import io
import os
import sys
import textwrap
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from importlib.metadata import version

from shard_format import TokenmillError
from shard_format.io.machine_limits import usable_cores
from shard_format.io.native_calls import teardown_may_hang
from tokenmill.terminal import printable_lines, set_up_logging

_WIDTH = 80
# Each module declares its flags and an example, and imports nothing heavy until it runs.
_NAMES = "curate prepare preview inspect dropped trace find remove plan verify report export undo clean"
COMMANDS = {name: import_module(f"tokenmill.commands.{name}") for name in _NAMES.split()}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # in an ASCII locale, `«` is printed as `\xab`
    parser, commands = new_parsers(sys.argv[1:] if arguments is None else arguments)
    options, rest = parser.parse_known_args(arguments)
    if rest and "rest" not in options:  # a command that declares `rest` gets the arguments that are not its own there
        commands[options.command].error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest
    set_up_logging(verbose=getattr(options, "verbose", False))
    try:
        status = COMMANDS[options.command].run(options) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (TokenmillError, OSError) as error:
        print(printable_lines(f"tokenmill: {error}".split("\n")), file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        print("tokenmill: interrupted. Finished work is kept for the same command.", file=sys.stderr)
        return 130
    return status


def new_parsers(declared: Container[str]) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the parser of the whole command line, and each command's. Only the `declared` ones get their flags."""
    parser = argparse.ArgumentParser(
        prog="tokenmill",
        description="Prepare LLM training data, and look into it.",
        epilog="`tokenmill COMMAND --help` gives a command's flags and an example.",
    )
    parser.add_argument("--version", action="version", version=f"tokenmill {version('tokenmill')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in declared:
            module.declare(command)
        example = "example:\n" + textwrap.indent(module.EXAMPLE, "  ")
        command.description = f"{textwrap.fill(command.description or '', _WIDTH)}\n\n{example}"
        command.epilog = textwrap.fill(command.epilog or "", _WIDTH)
    return parser, commands.choices


def _head_start(arguments: Sequence[str]) -> AbstractContextManager[None]:
    """Lets a job's workers import their modules while this process imports its own."""
    if arguments[:1] not in (["prepare"], ["curate"]) or usable_cores() == 1:
        return nullcontext()
    from beam_jobs.runners.worker_parent import spare_parent

    return spare_parent(is_verbose="--verbose" in arguments)


def script() -> int:
    """Runs the installed command, and skips the collection of Beam's objects at exit, which takes most of a second."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before numpy starts threads that nothing here uses
    gc.set_threshold(1_000_000)  # importing Beam makes most of that many objects, and none is garbage
    try:
        with _head_start(sys.argv[1:]):
            status = main()
    finally:
        gc.freeze()
    if teardown_may_hang.is_set():
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    return status
