"""Reading and writing ONNX files, with one clear line for one that is damaged."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, set_external_data, uses_external_data

Source = onnx.ModelProto | str | os.PathLike[str]
_POINTER = b"version https://git-lfs"


def located(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder of its external data if that is known."""
    return (source, None) if isinstance(source, onnx.ModelProto) else (read(source), Path(source).parent)


def read(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The model, whose external data is checked but not loaded."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"no ONNX file at {path}")
    _refuse_a_pointer(path)
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError(f"{path} is truncated or not an ONNX model: copy or export it again")
    for data, size in data_files(model, path.parent).items():
        _require_beside(data, path)
        if not data.is_file():
            raise FileNotFoundError(f"{path} keeps its weights in {data}, which is missing: copy that file too")
        _refuse_a_pointer(data)
        if data.stat().st_size < size:
            raise ValueError(f"{data}, which holds the weights of {path}, is truncated: copy it again")
    return model


def _require_beside(data: Path, model: Path) -> None:
    """As in ONNX Runtime, links may lead to the folder of the model's real file. The Hugging Face cache needs that."""
    if not any(data.resolve().is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise ValueError(f"{model} keeps its weights in {data.resolve()}, outside its folder: copy that file there")


def _refuse_a_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if _POINTER in file.read(len(_POINTER) + 3):
            raise ValueError(f"{path} is a Git LFS pointer, not the data itself: run `git lfs pull`")


def data_files(model: onnx.ModelProto, folder: Path) -> dict[Path, int]:
    """The files of a model's external data, each with the least size that it must have."""
    sizes: dict[Path, int] = {}
    for info in map(ExternalDataInfo, _external(model)):
        path = folder / info.location
        sizes[path] = max(sizes.get(path, 0), (info.offset or 0) + (info.length or 0))
    return sizes


def load_data(model: onnx.ModelProto, folder: Path) -> list[onnx.TensorProto]:
    """Bring in the external data of a model that `read` has checked. Returns the tensors that had some."""
    tensors = list(_external(model))
    for tensor in tensors:
        info = ExternalDataInfo(tensor)
        with (folder / info.location).open("rb") as file:  # ONNX's own loader follows no link
            file.seek(info.offset or 0)
            tensor.raw_data = file.read(info.length)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return tensors


def write(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Save a model whose external data lies in `folder`. That is copied to a file named after the model's."""
    for tensor in load_data(model, folder):
        set_external_data(tensor, f"{path.name}.data")
    onnx.save(model, path, "protobuf")


def hosts(model: onnx.ModelProto) -> Iterator[Any]:
    """The main graph, the functions, and all the graphs within them."""
    pending: list[Any] = [model.graph, *model.functions]
    while pending:
        yield (host := pending.pop())
        for attribute in (attribute for node in host.node for attribute in node.attribute):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for host in hosts(model) for node in host.node)


def _external(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    weights = [tensor for host in hosts(model) for tensor in getattr(host, "initializer", ())]
    attributes = [attribute for node in nodes(model) for attribute in node.attribute]
    constants = [tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors)]
    return filter(uses_external_data, weights + constants)
