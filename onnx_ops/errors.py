"""The library's one exception."""


class TranslationError(ValueError):
    """An operator's arguments are invalid, or the chosen target cannot express it."""


def require(condition: object, cause: str) -> None:
    """Raise `cause` unless the condition holds. The op and its arguments are added on the way out."""
    if not condition:
        raise TranslationError(cause)
