"""A model in the Python form that the passes edit, and back.

That form has no place for sparse tensors, maps and the like. They wait here, and their owners carry a ticket.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnxscript import ir

from onnx_ops.errors import root_cause
from onnx_ops.models import files

_TICKET = "onnx_ops.set_aside"
_Kind = onnx.AttributeProto
_FOREIGN_ATTRIBUTES = (_Kind.SPARSE_TENSOR, _Kind.SPARSE_TENSORS, _Kind.TYPE_PROTO, _Kind.TYPE_PROTOS, _Kind.STRINGS)


class Editable:
    def __init__(self, proto: onnx.ModelProto, folder: Path | None) -> None:
        """External data, which lies in `folder` if that is known, stays where it is."""
        self._original = proto
        self._restorers: list[Callable[[Any], None]] = []
        plain = copy.deepcopy(proto)  # reading also writes names into its tensors
        for host in files.hosts(plain):
            self._set_aside_from(host)
        try:
            self.model = ir.serde.deserialize_model(plain)
        except ir.serde.SerdeError as error:
            raise ValueError(f"the model cannot be read: {root_cause(error)}") from None
        if folder:
            ir.external_data.set_base_dir(self.model.graph, folder)

    def serialized(self) -> onnx.ModelProto:
        result = ir.serde.serialize_model(self.model)
        for host in list(files.hosts(result)):
            for owner in (host, *host.node):
                self._redeem(owner)
        result.training_info.extend(self._original.training_info)
        return result

    def _set_aside_from(self, host: Any) -> None:
        self._set_aside(host, "value_info", lambda entry: _is_foreign(entry.type))
        if isinstance(host, onnx.GraphProto):
            self._set_aside(host, "sparse_initializer", lambda _: True)
            self._untype(host)
        else:
            self._set_aside(host, "attribute_proto", lambda default: default.type in _FOREIGN_ATTRIBUTES)
        for node in host.node:
            self._set_aside(node, "attribute", lambda attribute: attribute.type in _FOREIGN_ATTRIBUTES)

    def _set_aside(self, owner: Any, field: str, is_foreign: Callable[[Any], bool]) -> None:
        entries = getattr(owner, field)
        places = [place for place, entry in enumerate(entries) if is_foreign(entry)]
        if places:
            taken = [copy.deepcopy(entries[place]) for place in places]
            for place in reversed(places):
                del entries[place]
            self._give_ticket(owner, lambda restored: getattr(restored, field).extend(taken))

    def _untype(self, graph: onnx.GraphProto) -> None:
        """An input or an output must stay in its place, so it gives up only its type."""
        types = {
            entry.name: copy.deepcopy(entry.type) for entry in (*graph.input, *graph.output) if _is_foreign(entry.type)
        }

        def retype(restored: onnx.GraphProto, types: dict[str, onnx.TypeProto] = types) -> None:
            for entry in (*restored.input, *restored.output):
                if entry.name in types:
                    entry.type.CopyFrom(types[entry.name])

        if types:
            retype(graph, dict.fromkeys(types, onnx.TypeProto()))
            self._give_ticket(graph, retype)

    def _give_ticket(self, owner: Any, restore: Callable[[Any], None]) -> None:
        owner.metadata_props.add(key=f"{_TICKET}.{len(self._restorers)}")
        self._restorers.append(restore)

    def _redeem(self, owner: Any) -> None:
        for place, entry in reversed(list(enumerate(owner.metadata_props))):
            stem, _, number = entry.key.rpartition(".")
            if stem == _TICKET:
                del owner.metadata_props[place]
                self._restorers[int(number)](owner)


def _is_foreign(proto: onnx.TypeProto) -> bool:
    """Whether it is anything but a tensor, or a sequence or an optional of tensors."""
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _is_foreign(getattr(proto, kind).elem_type)
    return kind not in ("tensor_type", None)
