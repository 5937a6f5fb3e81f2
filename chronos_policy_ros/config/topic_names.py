"""Topic names in a robot file. A relative name resolves in the stack's namespace."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_namespace = ContextVar("namespace", default="")


@contextmanager
def use_namespace(namespace: str) -> Iterator[None]:
    """Resolve relative topic names in `namespace` for robot files loaded inside the block."""
    token = _namespace.set(namespace.rstrip("/"))
    try:
        yield
    finally:
        _namespace.reset(token)


def resolve_topic_name(name: str) -> str:
    return name if name.startswith("/") else f"{_namespace.get()}/{name}"
