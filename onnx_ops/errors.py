"""The library's exceptions."""


class TranslationError(ValueError):
    """An operator's arguments are invalid, or the chosen target cannot express it."""


class UnsupportedError(TranslationError):
    """The arguments are valid, but beyond a documented limit."""


class ExportWarning(UserWarning):
    """The category of `export`'s warnings, for use with `warnings.filterwarnings`."""


class LimitedExportWarning(ExportWarning):
    """The exported model is right for only some of the declared sizes, and fails on the others."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def require_support(condition: object, cause: str) -> None:
    if not condition:
        raise UnsupportedError(cause)


def require(condition: object, cause: str) -> None:
    """Raise `cause` unless the condition holds. The op and its arguments are added on the way out."""
    if not condition:
        raise TranslationError(cause)
