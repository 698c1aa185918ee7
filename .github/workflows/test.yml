name: Test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install torch==2.13.0
      - run: pip install -e ".[cpu,test]" ./native ruff mypy clang-format
      - name: Lint
        run: |
          ruff check .
          ruff format --check .
          git ls-files '*.c' '*.cc' '*.cu' '*.cuh' '*.h' | xargs clang-format --dry-run --Werror
          mypy
      - name: The custom-op library is installed, so its tests will not skip
        run: python -c "import onnx_ops; onnx_ops.kernels_path()"
      - run: pytest -n 2
