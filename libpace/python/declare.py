"""Writes cffi's out-of-line ABI module from C headers: declare.py HEADER... OUTPUT."""

import re
import sys
from pathlib import Path

import cffi


def declarations(header: str) -> str:
    """The header as cffi takes it."""
    header = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    header = re.sub(r"^#.*$|PACE_API", "", header, flags=re.MULTILINE)
    # Array libraries give addresses as integers, and a cast for each would slow every call.
    return re.sub(r"(const )?void\*", "uintptr_t", header)


def main() -> None:
    *headers, output = sys.argv[1:]
    builder = cffi.FFI()
    for header in headers:
        builder.cdef(declarations(Path(header).read_text(encoding="utf-8")))
    builder.set_source("_libpace.declarations", None)
    builder.emit_python_code(output)


if __name__ == "__main__":
    main()
