"""Our samples for the ops that have no OpInfo."""

from __future__ import annotations

import itertools

import torch

from opinfo.arrangements import Call

_ENDS = ([8, 24, 32], [16, 16, 32], [0, 0, 32])
_OPERANDS = (((32, 8), (3, 8, 16)), ((3, 8, 16), (16, 32)), ((8, 32), (32, 16)))


def calls(op: str, dtype: torch.dtype) -> list[Call]:
    def make(*shape: int) -> torch.Tensor:
        return torch.testing.make_tensor(shape, dtype=dtype, device="cpu")

    def whole(*shape: int) -> torch.Tensor:  # products of these are exact in any order
        return torch.randint(-2, 3, shape).to(dtype)

    if op == "pad_sequence" and not dtype.is_complex:
        options = itertools.product(((3, 5, 2), (0, 4), (2,)), ((), (2, 3)), (False, True), ("right", "left"))
        return [
            (torch.nn.utils.rnn.pad_sequence, ([make(n, *row) for n in lengths], batch_first, 1.0, side))
            for lengths, row, batch_first, side in options
        ]
    if op == "_grouped_mm" and dtype in (torch.float16, torch.bfloat16, torch.float32):
        cut = [(whole(*a), whole(*b), torch.tensor(ends).int()) for a, b in _OPERANDS for ends in _ENDS]
        return [(torch.ops.aten._grouped_mm.default, args) for args in (*cut, (whole(3, 8, 16), whole(3, 16, 8)))]
    return []
