"""The `pypace` command."""

import argparse
import io
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import pypace
from pypace._io.atomic import write_atomically
from pypace._spec.arithmetics import ARITHMETICS
from pypace._spec.dtypes import CODES
from pypace._spec.modes import OUTSIDE
from pypace.cli._files import FORMATS, noting_inputs, refuse_overwriting, spell

_FIT_OPTIONS = "pieces degree tol error partition continuous outside dtype arithmetic"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.14, argparse takes -1e-3 for an option.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. An error is one line on stderr."""
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except KeyboardInterrupt:
        print("pypace: interrupted", file=sys.stderr)
        return 130
    except Exception as error:  # the user's own function may raise anything
        message = str(error)
        if not (message and isinstance(error, ValueError | TypeError | OSError | ImportError)):
            message = f"{type(error).__name__}: {message}"
        print(f"pypace: error: {_one_line(message)}", file=sys.stderr)
        return 1
    return 0


def _one_line(message: str) -> str:
    return " ".join(message.split())


def _parser() -> _Parser:
    parser = _Parser(prog="pypace", description="Fit and export piecewise polynomial tables.")
    parser.add_argument("--version", action="version", version=f"pypace {pypace.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{info,fit,export}")
    commands.add_parser("info", help="show the version, back ends and devices").set_defaults(
        run=_info
    )

    fit = commands.add_parser("fit", help="fit a table to a function")
    fit.set_defaults(run=_fit)
    add = fit.add_argument
    add("function", help="a name such as gelu, or module:function such as scipy.special:j0")
    add("--domain", nargs=2, type=float, metavar=("A", "B"), help="a name can do without")
    add("--pieces", type=int, help="at most this many (default 16; with --tol, a cap)")
    add("--degree", type=int, help="of each piece (default 3; with --tol, chosen for speed)")
    add("--tol", type=float, help="the largest error allowed")
    add("--error", choices=["abs", "rel", "l2"], help="default: rel with range reduction, else abs")
    where = fit.add_mutually_exclusive_group()
    where.add_argument("--partition", choices=["optimal", "uniform"], default="optimal")
    where.add_argument(
        "--points",
        dest="partition",
        nargs="+",
        type=float,
        metavar="X",
        help="the partition points themselves",
    )
    add("--continuous", action="store_true", help="make neighbouring pieces meet")
    add("--outside", choices=list(OUTSIDE), help="what x beyond the domain gets (default nan)")
    add("--dtype", choices=list(CODES), help="default: float32, or float64 where needed")
    add("--arithmetic", choices=list(ARITHMETICS), default="wide", help="pace: the hardware unit's")
    add("-o", "--output", metavar="FILE", help="save the table, as JSON unless FILE is .h or .hex")
    add("--plot", metavar="IMAGE", help="save a picture of the table and its error")

    export = commands.add_parser("export", help="write a saved table for C or the hardware unit")
    export.set_defaults(run=_export)
    add = export.add_argument
    add("table", help="a file from `pypace fit` or Table.save")
    add("--format", choices=list(FORMATS), help="default: by the output's suffix, else c")
    add("--name", help="for the C function (default: the file's stem)")
    add("-o", "--output", metavar="FILE", help="default: standard output")
    return parser


def _info(_: argparse.Namespace) -> None:
    info = pypace.build_info()
    print(f"pypace {info.version}")
    print(f"back ends: {', '.join(info.backends)}")
    if info.cuda_architectures:
        print(f"CUDA architectures: {' '.join(info.cuda_architectures)}")
    gpus = [f"cuda:{index} ({name})" for index, name in enumerate(info.devices)]
    print(f"devices: {', '.join(['cpu', *gpus])}")
    if info.no_gpu_reason:
        print(f"no GPU: {info.no_gpu_reason}")


def _fit(options: argparse.Namespace) -> None:
    outputs = options.output, options.plot
    settings = {name: getattr(options, name) for name in _FIT_OPTIONS.split()}
    with noting_inputs() as inputs:
        function = _find_function(options.function)
        refuse_overwriting(inputs(), outputs)
        table = pypace.fit(function, options.domain, **settings)
        refuse_overwriting(inputs(), outputs)
    contents = {}  # all are made before any is written, so that a failure changes no file
    if options.output is not None:
        contents[options.output] = spell(table, options.output, fallback="json")
    if options.plot is not None:
        os.environ["MPLBACKEND"] = "agg"  # a file needs no display
        image = io.BytesIO()
        table.plot().savefig(image, format=Path(options.plot).suffix[1:] or "png", dpi=150)
        contents[options.plot] = image.getvalue()
    for path, content in contents.items():
        write_atomically(path, content)
    print(table)


def _find_function(name: str) -> Any:
    if ":" not in name and "." not in name:
        return name
    sys.path.append(os.getcwd())  # for the user's own modules
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot find {name!r} as module:function: {error}") from None


def _export(options: argparse.Namespace) -> None:
    refuse_overwriting([options.table], [options.output])
    table, path = pypace.load(options.table), options.output
    name = options.name or Path(path or options.table).stem
    content = spell(table, path or "", options.format, name, fallback="c")
    if path is None:
        sys.stdout.write(content.decode())
    else:
        write_atomically(path, content)
