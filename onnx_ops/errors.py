"""The library's exceptions."""


class TranslationError(ValueError):
    """An operator's arguments are invalid, or the chosen target cannot express it."""


class UnsupportedError(TranslationError):
    """The arguments are valid, but beyond a documented limit."""


class ExportWarning(UserWarning):
    """Something that a user must know about an exported model."""


class LimitedExportWarning(ExportWarning):
    """An exported model holds for only some of the inputs that were declared."""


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
