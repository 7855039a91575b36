"""The limit on a file's nodes, which docs/limits.md states."""

from .._graph import formats

_NODES_IN_ANY_FILE = 2**22
_NODES_PER_ENTRY = 100


def check(rows: int, columns: int, entries: int) -> None:
    """A few bytes of a file can ask for any number of nodes, each of which costs features."""
    if formats.side((columns, rows)) == 0:
        raise ValueError("it has no nodes")
    if rows > (limit := max(_NODES_IN_ANY_FILE, _NODES_PER_ENTRY * entries)):
        raise ValueError(
            f"it has {rows:,} nodes, and the limit for {entries:,} entries is {limit:,}; "
            "correct the size, or number the nodes without gaps"
        )
