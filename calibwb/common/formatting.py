"""Format names and shapes for messages."""

from collections.abc import Iterable, Sequence


def format_name_list(names: Sequence[str], max_count: int = 4) -> str:
    """Return the first `max_count` of `names`, and the number of omitted ones."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def format_shape(shape: Iterable[object]) -> str:
    """Return `shape` as compilers print it: [1,8,64]."""
    return "[" + ",".join(str(size) for size in shape) + "]"


def replace_control_characters(text: str) -> str:
    """Return `text` with a space for each non-printable character, which a terminal could interpret."""
    return "".join(char if char.isprintable() else " " for char in text)
