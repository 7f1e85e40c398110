"""The command line: its arguments, and how it ends."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

import nfopt
from nfopt.cli import check, listing, models, plot, schema
from nfopt.errors import NfoptError, shortened


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(shortened(message))  # It may quote the names of files.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("nfopt", description="Checks and explains optimizer configs.")
    parser.add_argument("--version", action="version", version=f"nfopt {nfopt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "check": "validate a config, and show what each parameter gets",
        "list": "show the rules, schedules and wrappers, with their defaults",
        "schema": "print a JSON Schema of configs, for editors",
    }.items():
        commands.add_parser(name, help=purpose, description=purpose).add_argument(
            "--import",
            dest="modules",
            metavar="MODULE",
            action="append",
            default=[],
            help="import this first, for the rules that it registers",
        )
    checking = commands.choices["check"]
    checking.add_argument("config", help="a YAML, JSON or TOML file")
    add = checking.add_mutually_exclusive_group().add_argument
    add("--model", metavar="MODULE:FUNCTION", help="returns a Model, the params, or their shapes")
    add("--checkpoint", metavar="DIR[:KEY]", help="take the params' shapes from this run")
    checking.add_argument("--plot", metavar="FILE", type=Path, help="draw the schedules here")
    checking.add_argument("--steps", type=int, help="how far to draw; default: to their end")
    checking.add_argument("--devices", type=int, metavar="N", help="show what each of N would hold")
    checking.add_argument("--fsdp", action="store_true", help="with the params split over those")
    return parser


def _output(args: argparse.Namespace) -> str:
    for module in args.modules:
        models.import_module(module)
    if args.command == "list":
        return listing.listing()
    if args.command == "schema":
        return json.dumps(schema.schema(), indent=2)
    if args.steps is not None and not (args.plot and 0 < args.steps < 2**31):
        raise NfoptError("--steps says how far --plot draws. Give both, and at least 1 step.")
    has_params = args.model is not None or args.checkpoint is not None
    if (args.fsdp or args.devices is not None) and not (
        has_params and 0 < (args.devices or 0) < 2**31
    ):
        raise NfoptError(
            "--fsdp needs --devices, which needs a count from 1, and --model or --checkpoint."
        )
    if args.checkpoint is not None:
        params, saved = models.from_checkpoint(args.checkpoint)
    else:
        params, saved = None if args.model is None else models.from_function(args.model), None
    with models.users_code(f"Checking {args.config}"):
        plan, report = check.check(args.config, params, saved, args.devices, args.fsdp)
        if args.plot:
            plot.plot(plan, args.plot, args.steps)
    return report


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = _parser().parse_args(argv)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            output = _output(args)
        except NfoptError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    print(output, flush=True)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"warning: {shortened(message)}", file=sys.stderr)
    return 0


def run() -> None:
    """The installed command. It leaves the accelerators to the job that may be using them."""
    jax.config.update("jax_platforms", "cpu")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(main())
    except BrokenPipeError:  # as in `nfopt list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
