"""The `onnx-ops` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import json
import logging
import os
import re
import signal
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import onnx_ops
from onnx_ops import errors, runtime, targets
from onnx_ops.aten.registry import FUNCTIONS
from onnx_ops.kernels import library
from onnx_ops.models import checking, comparison, files, optimization


class _Failure(Exception):
    """A cause and its fix, for the user."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"onnx-ops: {message}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="onnx-ops", description="Correct, fast indexing for ONNX models.")
    parser.add_argument("--version", action="version", version=onnx_ops.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    export = commands.add_parser(
        "export",
        help="convert a file saved by torch.export.save",
        description="Convert a file saved by torch.export.save. Loading such a file can run code: trust its source.",
    )
    export.add_argument("program", type=Path, help="the .pt2 file")
    export.add_argument("--verify", action="store_true", help="compare with PyTorch on the saved example inputs")
    optimize = commands.add_parser("optimize", help="fix and speed up the indexing of an .onnx file")
    check = commands.add_parser(
        "check",
        help="find wrong or slow indexing in an .onnx file",
        description="Find wrong or slow indexing in an .onnx file. Exits with 1 if a result can be wrong.",
    )
    for command in (optimize, check):
        command.add_argument("model", type=Path, help="the .onnx file, which is left as it is")
    for command in (export, optimize, check):
        command.add_argument(
            "--target",
            choices=targets.TARGETS,
            default="portable",
            help="the runtime to tune for (default: %(default)s)",
        )
    for command in (export, optimize):
        command.add_argument("-o", "--output", required=True, help="the .onnx file; large weights go to OUTPUT.data")
        command.add_argument("--kernels", action="store_true", help="use the custom ops, with fallback functions")
        command.add_argument("--no-checks", action="store_true", help="leave out the run-time checks")
    check.add_argument(
        "--provider", choices=runtime.PROVIDERS, help="the execution provider (default: the target's own)"
    )
    check.add_argument("--json", action="store_true", help="print the findings as a JSON list")
    verify = commands.add_parser(
        "verify",
        help="compare the results and the speed of two .onnx files",
        description="Compare the results and the speed of two .onnx files. Exits with 1 if the results differ.",
    )
    comparison.add_arguments(verify)
    commands.add_parser("demo", help="time a graph network in PyTorch, in stock export and in onnx_ops")
    commands.add_parser("ops", help="list the supported overloads")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_parser().parse_args(argv))
    except KeyboardInterrupt:
        print("onnx-ops: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except (_Failure, OSError, ModuleNotFoundError, ValueError, MemoryError) as error:
        print("onnx-ops:", *(str(error) or "out of memory").split(), file=sys.stderr)
        return 1


def _run(args: argparse.Namespace) -> int:
    if args.command == "ops":
        print("\n".join(f"aten.{name}" for name in sorted(FUNCTIONS)))
        return 0
    if args.command == "demo":
        return _demo()
    if args.command == "check":
        return _check(args.model, args.target, args.provider, args.json)
    if args.command == "verify":
        return 0 if comparison.compare(args) else 1
    output, settings = _file_path(args.output), targets.resolve(args.target, args.kernels, not args.no_checks)
    if args.command == "export":
        _export(args.program, output, settings, args.verify)
    else:
        _optimize(args.model, output, settings)
    print(f"wrote {output}")
    return 0


def _demo() -> int:
    with _quiet():
        from onnx_ops import demo

        return 0 if demo.run() else 1


def _file_path(text: str) -> Path:
    if text.endswith(("/", os.sep)):  # a Path would forget it
        raise _Failure(f"{text} names a folder: choose an output file, such as {text}model.onnx")
    return Path(text)


def _check(source: Path, target: str, provider: str | None, as_json: bool) -> int:
    findings = onnx_ops.check(source, target=target, provider=provider)
    if as_json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=1))
    else:
        print("\n".join(checking.lines(findings)) or "no findings")
    return int(any(finding.wrong for finding in findings))


def _optimize(source: Path, output: Path, settings: targets.Settings) -> None:
    model = files.read(source)
    _check_output(output, source, *files.data_files(model, source.parent))
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        result = optimization.optimized(model, source.parent, settings)
    with _staged(output) as staged:
        files.write(result.model, source.parent, staged)
    for line in result.account:
        print(line)
    for note in (note for note in notes if note.category is UserWarning):
        print(note.message)


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """Nothing reaches the output's name until all is well. Staging beside it makes the last step a rename."""
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".onnx-ops-") as staging:
        yield Path(staging, output.name)
        for file in sorted(Path(staging).iterdir(), reverse=True):  # the weights before the model that names them
            file.replace(output.parent / file.name)


def _export(source: Path, output: Path, settings: targets.Settings, verify: bool) -> None:
    _check_program(source)
    _check_output(output, source)
    export = onnx_ops.export
    if verify:
        runtime.onnxruntime()
    with _staged(output) as staged:
        with _quiet() as notes:
            program = _load(source)
            try:
                export(program, target=settings, verbose=False).save(staged)
            except RuntimeError as error:
                raise _Failure(
                    f"cannot export {source}: {_root_cause(error)}; onnx_ops.export shows the full trace"
                ) from None
        for note in notes:
            if issubclass(note.category, errors.ExportWarning):
                print(note.message)
        if verify:
            print(report := _verify(program, staged, settings.has_kernels))
            if not report:
                raise _Failure(
                    f"verification failed, so {output} was not written; leave out --verify to write it anyway"
                )


def _check_program(source: Path) -> None:
    if not source.is_file():
        raise _Failure(f"{source} is not a file: give the path of one saved by torch.export.save")
    if not zipfile.is_zipfile(source):
        raise _Failure(f"{source} is truncated or not a .pt2 archive: save the program again with torch.export.save")
    if damage := _damage(source):
        raise _Failure(f"{source} is damaged ({damage}): copy it again, or save it again with torch.export.save")


def _check_output(output: Path, *sources: Path) -> None:
    if not output.parent.is_dir():
        raise _Failure(f"the folder {output.parent} does not exist: create it or choose another output")
    written = [path for path in (output, Path(f"{output}.data")) if path.exists()]
    if output.is_dir() or any(path.samefile(source) for path in written for source in sources):
        raise _Failure(f"{output} is a folder or the input itself: choose another output file")
    for path in (path for path in written if not path.is_file()):
        raise _Failure(f"{path} is not a regular file, and would be replaced: choose another output file")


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


def _verify(program: Any, staged: Path, has_kernels: bool) -> Any:
    if not program.example_inputs:
        raise _Failure("the program holds no example inputs: leave out --verify, or call onnx_ops.verify")
    args, kwargs = program.example_inputs
    try:
        return onnx_ops.verify(program, staged, [(*args, kwargs)], kernels=has_kernels and library.is_installed())
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise _Failure(f"cannot verify: {_root_cause(error)}; leave out --verify to write the model anyway") from None


def _root_cause(error: BaseException) -> str:
    error = errors.root_cause(error)
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextlib.contextmanager
def _quiet() -> Any:
    """PyTorch logs whole tracebacks on the way to an error that we report in a line."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as notes, contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("always")
            yield notes
    finally:
        logging.disable(logging.NOTSET)
