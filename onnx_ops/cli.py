"""The `onnx-ops` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import re
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import onnx_ops
from onnx_ops import runtime, targets
from onnx_ops.registry import FUNCTIONS


class _Failure(Exception):
    """A cause and its fix, for the user."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"onnx-ops: {message}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="onnx-ops", description="Export PyTorch programs to ONNX with correct, fast indexing.")
    commands = parser.add_subparsers(dest="command", required=True)
    export = commands.add_parser(
        "export",
        help="convert a file saved by torch.export.save",
        description="Convert a file saved by torch.export.save. Loading such a file can run code: trust its source.",
    )
    export.add_argument("program", type=Path, help="the .pt2 file")
    export.add_argument("-o", "--output", required=True, help="the .onnx file; large weights go to OUTPUT.data")
    export.add_argument("--target", choices=targets.TARGETS, default="portable", help="what to tune for (%(default)s)")
    export.add_argument("--verify", action="store_true", help="compare with PyTorch on the saved example inputs")
    commands.add_parser("ops", help="list the supported overloads")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command == "ops":
        print("\n".join(f"aten.{name}" for name in sorted(FUNCTIONS)))
        return 0
    try:
        _export(args.program, _file_path(args.output), args.target, args.verify)
    except (_Failure, OSError, ModuleNotFoundError, onnx_ops.TranslationError) as error:
        print("onnx-ops:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


def _file_path(text: str) -> Path:
    if text.endswith(("/", os.sep)):  # a Path would forget it
        raise _Failure(f"{text} names a folder: choose an output file, such as {text}model.onnx")
    return Path(text)


def _export(source: Path, output: Path, target: str, verify: bool) -> None:
    _check_paths(source, output)
    export = onnx_ops.export
    if verify:
        runtime.onnxruntime()
    # Nothing reaches the output's name until all is well. Staging beside it makes the last step a rename.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".onnx-ops-") as staging:
        staged = Path(staging, output.name)
        with _quiet():
            program = _load(source)
            try:
                export(program, target=target, verbose=False).save(staged)
            except RuntimeError as error:
                raise _Failure(
                    f"cannot export {source}: {_root_cause(error)}; onnx_ops.export shows the full trace"
                ) from None
            report = _verify(program, staged) if verify else None
        if report is not None:
            print(report)
            if not report:
                raise _Failure(
                    f"verification failed, so {output} was not written; leave out --verify to write it anyway"
                )
        for file in sorted(Path(staging).iterdir(), reverse=True):  # the weights before the model that names them
            file.replace(output.parent / file.name)
    print(f"wrote {output}")


def _check_paths(source: Path, output: Path) -> None:
    if not source.is_file():
        raise _Failure(f"{source} is not a file: give the path of one saved by torch.export.save")
    if not zipfile.is_zipfile(source):
        raise _Failure(f"{source} is truncated or not a .pt2 archive: save the program again with torch.export.save")
    if damage := _damage(source):
        raise _Failure(f"{source} is damaged ({damage}): copy it again, or save it again with torch.export.save")
    if not output.parent.is_dir():
        raise _Failure(f"the folder {output.parent} does not exist: create it or choose another output")
    if output.is_dir() or (output.exists() and output.samefile(source)):
        raise _Failure(f"{output} is a folder or the input itself: choose another output file")


def _damage(source: Path) -> str | None:
    """PyTorch does not compare the checksums, so it would load weights that have changed."""
    try:
        with zipfile.ZipFile(source) as archive:
            member = archive.testzip()
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        return str(error)
    return member and f"the checksum of {member} fails"


def _load(source: Path) -> Any:
    import torch

    try:
        with source.open("rb") as file:  # given a path, torch insists on the .pt2 suffix
            return torch.export.load(file)
    except Exception as error:  # a foreign archive can raise anything
        # The error's own text points at warnings, which are not shown.
        cause = re.sub(r",? *check the warnings above.*", "", _root_cause(error), flags=re.IGNORECASE)
        raise _Failure(
            f"{source} is not a program that torch {torch.__version__} can load ({cause}): "
            "save it with torch.export.save, not torch.save or torch.jit.save"
        ) from None


def _verify(program: Any, staged: Path) -> Any:
    if not program.example_inputs:
        raise _Failure("the program holds no example inputs: leave out --verify, or call onnx_ops.verify")
    args, kwargs = program.example_inputs
    try:
        return onnx_ops.verify(program, staged, [(*args, kwargs)])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise _Failure(f"cannot verify: {_root_cause(error)}; leave out --verify to write the model anyway") from None


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextlib.contextmanager
def _quiet() -> Any:
    """PyTorch logs whole tracebacks on the way to an error that we report in a line."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
