"""A matrix product for each group."""

from __future__ import annotations

import dataclasses

from onnx_ops import targets
from onnx_ops.errors import require_support
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import Shape, Tensor, as_tensor, cast, constant, replaced, vector
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.ragged import bounds as group_bounds
from onnx_ops.targets import Strategy


def grouped(left: Tensor, right: Tensor, bounds: Tensor) -> Tensor:
    """The bounds start at 0, and cut a matrix beside a stack of one matrix for each group, or else the shared axis.

    What lies past the last edge gives zeros.
    """
    emit.require_data_sizes()
    dtype, is_stored = left.dtype, (left if left.rank == 3 else right).literal
    left, right = emit.widened("MatMul", left), emit.widened("MatMul", right)
    groups, (starts, ends) = bounds.numel - 1, group_bounds.starts_and_ends(bounds)
    used = emit.size_of(emit.gather(bounds, 0, as_tensor(groups)))
    is_counted, target = isinstance(groups, int) and groups > 0, targets.current()
    is_fatal = not target.has_empty_product and left.rank == right.rank
    require_support(not is_fatal, "the groups cut the shared axis, and WebGPU's MatMul crashes where one is empty")
    shape: Shape
    if left.rank == right.rank:
        axis, shape = 0, (groups, left.shape[0], right.shape[1])
        tail = emit.full(replaced(shape, 0, 0), 0, left.dtype)
    else:
        axis, shape = left.rank - 2, (left.shape[-2], right.shape[-1])
        tail = emit.full(replaced(shape, axis, shape[axis] - used), 0, left.dtype)
    # For each operand, the axis that is cut. A stack has none.
    cuts = [(left, None if left.rank == 3 else 3 - right.rank), (right, None if right.rank == 3 else left.rank - 2)]

    def multiplied(a: Tensor, b: Tensor) -> Tensor:
        result = emit.matmul(a, b)
        return emit.placed(result, 1, 3) if len(shape) == 3 else result

    def written_out() -> Tensor:
        assert isinstance(groups, int)

        def parts(x: Tensor, cut: int | None) -> list[Tensor]:
            if cut is None:
                return [emit.gather(x, 0, constant(group)) for group in range(groups)]
            return emit.split(x, cut, emit.concat([ends - starts, vector([x.shape[cut] - used])], 0))[:-1]

        return emit.concat([*map(multiplied, *(parts(*entry) for entry in cuts)), tail], axis)

    def in_a_loop() -> Tensor:
        busy = emit.iota(groups) if len(shape) == 3 else emit.true_positions(ends > starts)

        def piece(step: Tensor) -> Tensor:
            group = emit.gather(busy, 0, step)
            first, end = (emit.size_of(emit.gather(bound, 0, group)) for bound in (starts, ends))
            parts = [
                emit.gather(x, 0, group) if cut is None else emit.sliced(x, cut, first, end, end - first)
                for x, cut in cuts
            ]
            return multiplied(*parts)

        pieces = shape if len(shape) == 3 else replaced(shape, axis, used)
        return emit.concat([control.concat_loop(busy.numel, piece, axis, pieces, left.dtype), tail], axis)

    # The runtime takes stored weights apart once, on loading. Others are copied in each run, so only the busy ones are.
    result = cheapest(
        Way(Strategy.PRODUCTS_WRITTEN_OUT, written_out, is_counted, is_stored),
        Way(Strategy.PRODUCTS_IN_A_LOOP, in_a_loop, target.has_loop or not is_counted),
    )
    return cast(dataclasses.replace(result, shape=shape), dtype)
