"""Programs that must match PyTorch. Each `case_*` returns a program and the input tuples to run it on."""

import pytest


def cases(*modules):
    return [
        pytest.param(case, id=name.removeprefix("case_"))
        for module in modules
        for name, case in vars(module).items()
        if name.startswith("case_")
    ]
