"""Which sites of a model are converted. Its loops and branches stay as they are until a capture needs them."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Hashable, Iterable

from onnx_ops import targets
from onnx_ops.exporter import bytecode
from onnx_ops.exporter.capture.control import source, transform
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.capture.control.transform import Transformed


class NeedsConversion(BaseException):
    """Capture must start afresh. It has to pass the handlers of the model and of the exporter."""


@dataclasses.dataclass
class Conversion:
    """It lasts from one capture to the next."""

    rolls: bool  # whether to convert loops of a fixed count
    merges: bool  # whether to convert branches
    refused: dict[Site, str] = dataclasses.field(default_factory=dict)  # with the reason
    excuse: str = ""  # why no loop is converted, if none is
    used_a_choice: bool = False  # some capture converted what it need not have
    used_anything: bool = False
    _wanted: dict[str, set[Site]] = dataclasses.field(default_factory=dict)  # by file
    _files: dict[str, Transformed] = dataclasses.field(default_factory=dict)

    @staticmethod
    def for_settings(settings: targets.Settings) -> Conversion:
        """A model without checks may be meant for a CUDA graph or a compiler, which take no Loop."""
        target = settings.target
        excuse = "" if target.has_loop and target.has_if else f"target {target.name!r} lacks the control flow"
        return Conversion(rolls=not excuse and settings.wants_checks, merges=not excuse, excuse=excuse)

    def give_up(self, excuse: str) -> None:
        vars(self).update(vars(Conversion(rolls=False, merges=False, excuse=excuse)))

    def after_a_failure(self, cause: str) -> Conversion | None:
        """One that converts less, if a conversion may be to blame."""
        if self.used_a_choice and (self.rolls or self.merges):
            return Conversion(rolls=False, merges=False)
        return Conversion(rolls=False, merges=False, excuse=cause) if self.used_anything else None

    def has(self, file: str) -> bool:
        return file in self._wanted

    def want(self, sites: Iterable[Site] = (), files: Iterable[str] = ()) -> None:
        """It raises if that changes any code."""
        new = [site for site in sites if site not in self._wanted.get(site.file, ())]
        changed = {site.file for site in new} | {file for file in files if not self.has(file) and source.of(file)}
        for file in changed:
            self._wanted.setdefault(file, set()).update(site for site in new if site.file == file)
            parsed = source.of(file)
            assert parsed is not None
            self._files[file] = transform.with_sites(parsed, self._wanted[file])
        if changed:
            self.used_anything = True
            raise NeedsConversion

    def refuse(self, site: Site, reason: str) -> None:
        self.refused[site] = reason
        raise NeedsConversion

    def code_of(self, function: types.FunctionType) -> types.CodeType:
        code = function.__code__
        file = self._files.get(code.co_filename)
        if file is None and bytecode.tests_identity(code) and (parsed := source.of(code.co_filename)):
            file = transform.without_sites(parsed)
        return (file and file.code_for(code)) or code

    def site(self, key: tuple[Hashable, ...]) -> Site | None:
        """None for code that has outlived the export which made it."""
        file = self._files.get(str(key[0]))
        return file.sites.get(key) if file else None
