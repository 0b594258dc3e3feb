"""Makes text from a file safe to show on a terminal."""


def one_line(text: str, limit: int | None = 200) -> str:
    """`text` cut to `limit` characters, with everything unprintable escaped."""
    if limit is not None and len(text) > limit:
        text = text[:limit] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """A key, name or value as an error message shows it."""
    if isinstance(value, str):
        return f"'{one_line(value)}'"
    return f"an array of {len(value)}" if isinstance(value, list) else repr(value)
