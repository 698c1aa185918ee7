"""A sparse matrix times a dense one, as a sum over the entries. ONNX has no sparse values."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from onnx_ops.errors import TranslationError, require
from onnx_ops.exporter.torch_private import assume, frames

_USES = "a sparse matrix can be transposed, scaled, made dense, or multiplied with a dense one"
_PARAMETERS = "input", "sparse", "mat1", "mat2", "other", "vec", "dense", "reduce"  # of the products, in order


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """What the model holds in place of a sparse matrix while it is captured. Entries at one place add up."""

    rows: Tensor
    columns: Tensor
    numbers: Tensor
    shape: tuple[Any, ...]
    layout: torch.layout
    is_as_given: bool = True  # PyTorch would hold these very entries, in this order
    is_coalesced_lazily: bool = False  # PyTorch has added up the entries at each place, and we have put that off

    ndim = 2
    dtype = property(lambda self: self.numbers.dtype)
    device = property(lambda self: self.numbers.device)
    is_sparse = property(lambda self: self.layout == torch.sparse_coo)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """It passes for a tensor with the model. Capture would try to trace one."""
        asker = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_the_models = asker and (frames.is_the_models(asker) or asker.f_code.co_name in ("is_tensor", "_isinstance"))
        return Tensor if is_the_models else Entries

    def dim(self) -> int:
        return 2

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def coalesce(self) -> Entries:
        return dataclasses.replace(self, is_as_given=False, is_coalesced_lazily=True)

    def to_sparse_csr(self) -> Entries:
        return (
            self if self.layout == torch.sparse_csr else dataclasses.replace(self.coalesce(), layout=torch.sparse_csr)
        )

    def t(self) -> Entries:
        return dataclasses.replace(
            self, rows=self.columns, columns=self.rows, shape=self.shape[::-1], is_as_given=False
        )

    T = mT = property(t)

    def transpose(self, dim0: int, dim1: int) -> Entries:
        return self if dim0 % 2 == dim1 % 2 else self.t()

    def to(self, *args: Any, **kwargs: Any) -> Entries:
        converted = self.numbers.to(*args, **kwargs)
        commutes_with_sums = converted.dtype == self.dtype or (
            converted.is_floating_point() and self.dtype.is_floating_point
        )
        if commutes_with_sums or not self.is_coalesced_lazily:
            return dataclasses.replace(self, numbers=converted)
        places, owners = (self.rows * self.shape[1] + self.columns).unique(return_inverse=True)
        sums = self.numbers.new_zeros(places.shape).index_add(0, owners, self.numbers).to(*args, **kwargs)
        return Entries(places // self.shape[1], places % self.shape[1], sums, self.shape, self.layout)

    def float(self) -> Entries:
        return self.to(torch.float32)

    def to_dense(self) -> Tensor:
        return self.numbers.new_zeros(self.shape).index_put((self.rows, self.columns), self.numbers, accumulate=True)

    def __mul__(self, factor: Any) -> Entries:
        require(getattr(factor, "ndim", 0) == 0, f"torch.mul of a sparse matrix and a tensor: {_USES}")
        return dataclasses.replace(self, numbers=self.numbers * factor)

    __rmul__ = __mul__

    def __matmul__(self, dense: Any) -> Tensor:
        return _product(self, dense)

    mm = mv = matmul = __matmul__

    def __rmatmul__(self, dense: Any) -> Tensor:
        return _product(dense, self)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TranslationError(f"an operator on a sparse matrix: {_USES}")

    __eq__ = __ne__ = __bool__ = __len__ = __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise TranslationError(f"Tensor.{name} of a sparse matrix: {_USES}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(func in RULES, f"torch.{getattr(func, '__name__', func)} of a sparse matrix: {_USES}")
        return RULES[func](*args, **(kwargs or {}))


def _coo(indices: Any, values: Any, size: Any = None, *, dtype: Any = None, device: Any = None, **_: Any) -> Entries:
    indices, values = torch.as_tensor(indices, device=device), torch.as_tensor(values, dtype=dtype, device=device)
    require(indices.shape[0] == 2 and values.ndim == 1, "torch.sparse_coo_tensor: only a matrix can be exported")
    rows, columns = indices.long().unbind()
    shape = (rows.max().item() + 1, columns.max().item() + 1) if size is None else tuple(size)
    return Entries(rows, columns, values, shape, torch.sparse_coo)


def _csr(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    **_: Any,
) -> Entries:
    bounds, columns = (torch.as_tensor(x, device=device).long() for x in (crow_indices, col_indices))
    values = torch.as_tensor(values, dtype=dtype, device=device)
    require(bounds.ndim == values.ndim == 1, "torch.sparse_csr_tensor: only a matrix can be exported")
    rows = torch.repeat_interleave(bounds[1:] - bounds[:-1], output_size=columns.shape[0])
    shape = (bounds.shape[0] - 1, columns.max().item() + 1) if size is None else tuple(size)
    return Entries(rows, columns, values, shape, torch.sparse_csr)


def _product(left: Any, right: Any, reduce: str = "sum") -> Any:
    if not isinstance(left, Entries):
        if not isinstance(right, Entries):
            return NotImplemented
        return _product(right.t(), left.movedim(-1, 0).reshape(left.shape[-1], -1)).t().reshape(*left.shape[:-1], -1)
    require(isinstance(right, Tensor) and right.ndim in (1, 2), f"torch.mm of a sparse matrix: {_USES}")
    require(left.dtype == right.dtype, f"torch.mm: the sparse matrix is {left.dtype}, and the dense one {right.dtype}")
    assume(left.shape[1] == right.shape[0])
    terms = right.index_select(0, left.columns) * (left.numbers[:, None] if right.ndim == 2 else left.numbers)
    zeros = terms.new_zeros(left.shape[0], *right.shape[1:])
    if reduce == "sum":
        return zeros.index_add(0, left.rows, terms)
    is_csr = left.is_as_given and left.layout == torch.sparse_csr
    require(is_csr, f"torch.sparse.mm(reduce={reduce!r}): build the matrix with torch.sparse_csr_tensor")
    return zeros.index_reduce(
        0, left.rows, terms, {"max": "amax", "min": "amin"}.get(reduce, reduce), include_self=False
    )


def _matmul(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    given = (*args, *(kwargs[name] for name in _PARAMETERS if name in kwargs))
    if not any(isinstance(x, Entries) for x in given):
        return NotImplemented
    require(kwargs.keys() <= set(_PARAMETERS), f"a product with a sparse matrix takes none of {list(kwargs)}")
    return _written(_product(*given), out)


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    for ours, theirs in zip(result.shape, out.shape, strict=True):
        assume(ours == theirs)
    return out.copy_(result)


def _addmm(
    input: Any, mat1: Any, mat2: Any, *args: Any, beta: Any = 1, alpha: Any = 1, out: Any = None, **options: Any
) -> Any:
    product = _matmul(mat1, mat2)
    if product is NotImplemented:
        return product
    require(not (args or options or isinstance(input, Entries)), f"this call of torch.addmm: {_USES}")
    product = product if alpha == 1 else product * alpha
    return _written(product if beta == 0 else torch.add(product, input, alpha=beta), out)


def with_entries(model: torch.nn.Module) -> torch.nn.Module:
    """The model, or if it holds sparse matrices, a copy with their entries instead. It shares all dense tensors."""
    held = [
        (path, name, x)
        for path, module in model.named_modules()
        for name, x in (
            *vars(module).items(),
            *module.named_buffers(recurse=False),
            *module.named_parameters(recurse=False),
        )
        if isinstance(x, Tensor)
    ]
    sparse = [(path, name, x) for path, name, x in held if x.layout != torch.strided]
    if not sparse:
        return model
    twin = copy.deepcopy(model, {id(x): x for _, _, x in held})
    for path, name, matrix in sparse:
        require(matrix.ndim == 2 and not matrix.dense_dim(), f"{name} is sparse, and only a matrix can be exported")
        coo, owner = matrix.detach().to_sparse_coo().coalesce(), twin.get_submodule(path)
        delattr(owner, name)
        parts = {"rows": coo.indices()[0], "columns": coo.indices()[1], "numbers": coo.values()}
        parts = {part: x.clone() for part, x in parts.items()}
        setattr(owner, name, Entries(**parts, shape=tuple(matrix.shape), layout=matrix.layout))
    return twin


_PRODUCTS = (torch.mm, torch.mv, torch.matmul, torch.spmm, Tensor.mm, Tensor.matmul, Tensor.__matmul__)
RULES: dict[Any, Callable[..., Any]] = {
    torch.sparse_coo_tensor: _coo,
    torch.sparse_csr_tensor: _csr,
    **dict.fromkeys((*_PRODUCTS, torch.sparse.mm), _matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm, torch.sparse.addmm), _addmm),
}
