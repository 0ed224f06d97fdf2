"""The `shmring` command. Standard output carries the result alone, as text or as JSON."""

import argparse
import contextlib
import importlib.metadata
import json
import sys
import traceback
from collections.abc import Sequence

from shmring._cli import bench, doctor, index, preview, run, tune
from shmring._cli.common import Outcome, UsageError
from shmring.errors import ShmringError

_FAILED, _USAGE, _INTERRUPTED = 1, 2, 130
_COMMANDS = {"doctor": doctor, "bench": bench, "tune": tune, "preview": preview, "index": index}
_EXIT_CODES = """exit codes:
  0    success
  1    a check, a contender or the dataset failed
  2    the arguments are wrong
  130  interrupted"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows `run` is the program's own, so argparse must not see it.
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        try:
            run.become(words[1:])
        except UsageError as error:
            print(f"shmring run: error: {error}", file=sys.stderr)
            return _USAGE
    args = _parser().parse_args(words)
    try:
        # A dataset that prints must not spoil the result.
        with contextlib.redirect_stdout(sys.stderr):
            outcome: Outcome = _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        # Our own errors say what to do. For one from the user's code, the traceback does.
        ours = isinstance(error, UsageError | ShmringError)
        if not ours:
            traceback.print_exc()
        message = str(error) if ours else f"{type(error).__name__}: {error}"
        print(f"shmring {args.command}: error: {message}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": message}))
        return _USAGE if isinstance(error, UsageError) else _FAILED
    print(json.dumps(outcome.record, indent=2) if args.json else outcome.text)
    return 0 if outcome.ok else _FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shmring",
        description="Check, measure and tune data loading on this machine.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"shmring {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in {"run": run, **_COMMANDS}.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.DESCRIPTION,
            epilog=f"examples:\n{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        if module is not run:
            command.epilog = f"{command.epilog}\n\n{_EXIT_CODES}"
            command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("shmring")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
