"""Programs that must match PyTorch. Each `case_*` returns a program and the input tuples to run it on."""

import pytest


def cases(*modules, prefix="case_"):
    return [
        pytest.param(case, id=name.removeprefix(prefix))
        for module in modules
        for name, case in vars(module).items()
        if name.startswith(prefix)
    ]
