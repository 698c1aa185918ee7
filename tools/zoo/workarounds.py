"""For each model that cannot be exported as it is, what to do instead."""

WORKAROUNDS: dict[str, str] = {}
