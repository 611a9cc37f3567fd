"""The `pypace` command."""

import argparse
import io
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pypace
from pypace._io.atomic import write_atomically
from pypace._spec.dtypes import CODES
from pypace._spec.fixed import Fixed
from pypace._spec.modes import OUTSIDE
from pypace.cli._csv import read_columns
from pypace.cli._files import FORMATS, format_of, noting_inputs, refuse_overwriting

_FIT_OPTIONS = "pieces degree tol error partition continuous smooth monotone outside dtype"
_FUNCTION_OPTIONS = "domain arithmetic exact_at max_calls"
_FIXED_OPTIONS = "fixed coeff_bits verilog testbench"
_SAMPLE_OPTIONS = "x y decimal"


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
    except BrokenPipeError:  # The reader has stopped early, as `head` does.
        # Python flushes stdout at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("pypace: interrupted", file=sys.stderr)
        return 130
    except Exception as error:  # The user's own function may raise anything.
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

    _add_fit_options(commands.add_parser("fit", help="fit a table to a function or to samples"))

    export = commands.add_parser("export", help="write a saved table for C or for hardware")
    export.set_defaults(run=_export)
    add = export.add_argument
    add("table", help="a file from `pypace fit` or Table.save")
    add("--format", choices=list(FORMATS), help="default: by the output's suffix, else c")
    add("--name", help="for the C function or the module (default: a file's stem)")
    add("-o", "--output", metavar="FILE", help="default: standard output")
    return parser


def _add_fit_options(fit: argparse.ArgumentParser) -> None:
    fit.set_defaults(run=_fit)
    add = fit.add_argument
    add("source", help="a name such as gelu, module:function such as math:sin, or a CSV file")
    add("--pieces", type=int, help="at most this many (default 16; with --tol, a cap)")
    add("--degree", type=int, help="of each piece (default 3, or with --tol chosen for speed)")
    add("--tol", type=float, help="the largest error allowed, or for l2 on samples the RMS")
    add("--error", choices=["abs", "rel", "l2"], help="default: l2 for samples, else abs or rel")
    add("--weight", metavar="W", help="module:function, or for samples a column")
    where = fit.add_mutually_exclusive_group()
    where.add_argument("--partition", choices=["optimal", "uniform"])
    where.add_argument(
        "--points",
        dest="partition",
        nargs="+",
        type=float,
        metavar="X",
        help="the partition points themselves",
    )
    switch = argparse.BooleanOptionalAction
    add("--continuous", action=switch, help="make the pieces meet (the default for samples)")
    add("--smooth", type=int, metavar="K", help="make K derivatives continuous too")
    add("--monotone", action="store_true", help="never turn against the overall direction")
    add("--outside", choices=list(OUTSIDE), help="what x beyond the domain gets (default nan)")
    add("--dtype", choices=list(CODES), help="default: float32, or float64 where needed")
    add("-o", "--output", metavar="FILE", help="save the table, as JSON unless FILE is .h or .hex")
    add("--plot", metavar="IMAGE", help="save a picture of the table and its error")

    add = fit.add_argument_group("for a function").add_argument
    add("--domain", nargs=2, type=float, metavar=("A", "B"), help="a name can do without")
    add("--arithmetic", choices=["wide", "pace"], help="pace: the hardware unit's")
    add("--exact-at", nargs="+", type=float, metavar="X", help="give the function's value there")
    add("--max-calls", type=int, metavar="N", help="call the function at no more points")

    add = fit.add_argument_group("for a function in fixed point").add_argument
    add("--fixed", nargs=2, type=_format, metavar=("X", "Y"), help="each BITS,FRACTION or BITS")
    add("--coeff-bits", type=int, metavar="N", help="a cap on each coefficient's width")
    add("--verilog", metavar="FILE", help="save a module that is named after the file")
    add("--testbench", metavar="FILE", help="save a test bench for that module")

    add = fit.add_argument_group("for a CSV file").add_argument
    add("--x", metavar="COLUMN", help="a name from the header, or a number from 1")
    add("--y", metavar="COLUMN", help="likewise")
    add("--decimal", choices=[".", ","], metavar="MARK", help=". or , where the file allows both")


def _format(text: str) -> Any:
    if not re.fullmatch(r"\d{1,9}(,-?\d{1,9})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no format; expected one like 16,11 or 16")
    return tuple(map(int, text.split(","))) if "," in text else int(text)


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
    outputs = options.output, options.plot, options.verilog, options.testbench
    with noting_inputs() as inputs:
        fit = _for_samples(options) if _is_file(options.source) else _for_function(options)
        refuse_overwriting(inputs(), outputs)
        table = fit(**_given(options, _FIT_OPTIONS))
        refuse_overwriting(inputs(), outputs)
    contents = {}  # All are made before any is written, so that a failure changes no file.
    if options.output is not None:
        spell = FORMATS[format_of(options.output, "json")]
        contents[options.output] = spell(table, Path(options.output).stem).encode()
    for chosen, path in _given(options, "verilog testbench").items():
        contents[path] = FORMATS[chosen](table, Path(options.verilog).stem).encode()
    if options.plot is not None:
        os.environ["MPLBACKEND"] = "agg"  # A file needs no display.
        image = io.BytesIO()
        table.plot().savefig(image, format=Path(options.plot).suffix[1:] or "png", dpi=150)
        contents[options.plot] = image.getvalue()
    for path, content in contents.items():
        write_atomically(path, content)
    print(table)
    if table.cost is not None:
        print(table.cost)


def _is_file(source: str) -> bool:
    """Whether the source is a file of samples. A bare name is always a function's."""
    is_path = "." in source or os.sep in source
    return source.lower().endswith((".csv", ".tsv")) or (is_path and os.path.exists(source))


def _given(options: argparse.Namespace, names: str) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in names.split()}
    return {name: value for name, value in values.items() if value is not None}


def _refuse_options(options: argparse.Namespace, names: str, source: str) -> None:
    for name in _given(options, names):
        raise ValueError(f"--{name.replace('_', '-')} does not apply to {source}")


def _for_samples(options: argparse.Namespace) -> Callable[..., pypace.Table]:
    _refuse_options(options, f"{_FUNCTION_OPTIONS} {_FIXED_OPTIONS}", "a file of samples")
    chosen = {"x": options.x, "y": options.y, **_given(options, "weight")}
    columns = read_columns(options.source, chosen, options.decimal)
    return partial(pypace.fit_samples, columns["x"], columns["y"], weight=columns.get("weight"))


def _for_function(options: argparse.Namespace) -> Callable[..., pypace.Table]:
    _refuse_options(options, _SAMPLE_OPTIONS, "a function")
    settings = _given(options, _FUNCTION_OPTIONS)
    if options.fixed is None:
        _refuse_options(options, _FIXED_OPTIONS, "a table without --fixed")
    else:
        _refuse_options(options, "arithmetic", "a table with --fixed")
        x, y = options.fixed
        settings["arithmetic"] = Fixed(x, y, options.coeff_bits)
    if options.testbench is not None and options.verilog is None:
        raise ValueError("--testbench needs --verilog, whose module it tests")
    if options.weight is not None:
        settings["weight"] = _find_function(options.weight)
    return partial(pypace.fit, _find_function(options.source), **settings)


def _find_function(name: str) -> Any:
    if ":" not in name and "." not in name:
        return name
    sys.path.append(os.getcwd())  # This finds the user's own modules.
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot find {name!r} as module:function: {error}") from None


def _export(options: argparse.Namespace) -> None:
    refuse_overwriting([options.table], [options.output])
    table, path = pypace.load(options.table), options.output
    chosen = options.format or format_of(path or "", "c")
    # A module and its test bench are in two files, and must agree on the name.
    named_after = options.table if chosen in ("verilog", "testbench") else path or options.table
    content = FORMATS[chosen](table, options.name or Path(named_after).stem).encode()
    if path is None:
        sys.stdout.write(content.decode())
    else:
        write_atomically(path, content)
