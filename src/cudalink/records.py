"""Classes of annotated fields that act as dataclasses without importing `dataclasses`.

That import costs more than the rest of a warm start, so it waits until someone inspects a record.
For the same reason modules here set ``TYPE_CHECKING = False`` instead of importing `typing`.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


class _FromDataclass:
    """An attribute that `dataclasses` looks for, taken from a real dataclass with the same fields."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type[_Fields]) -> Any:
        import dataclasses

        if "_twin" not in vars(owner):
            fields: list[Any] = [
                (name, kind, getattr(owner, name)) if hasattr(owner, name) else (name, kind)
                for name, kind in owner._fields.items()
            ]
            owner._twin = dataclasses.make_dataclass(owner.__name__, fields)
        return getattr(owner._twin, self._name)


class _Fields:
    if TYPE_CHECKING:
        _fields: ClassVar[dict[str, str]]
        _twin: ClassVar[type]
    else:
        _fields = {}
        __dataclass_fields__ = _FromDataclass()
        __dataclass_params__ = _FromDataclass()

    def __init_subclass__(cls) -> None:
        if not cls.__annotations__ or not cls.__module__.startswith("cudalink."):
            return
        cls._fields = {**cls._fields, **cls.__annotations__}
        scope: dict[str, Any] = {}
        lines = [f"def __init__(self, {', '.join(cls._fields)}):", "own = self.__dict__"]
        for name in cls._fields:  # a None that the class supplies is not stored, so that set fields are quick to list
            lines.append(f"if {name} is not None: " * (getattr(cls, name, 0) is None) + f"own['{name}'] = {name}")
        lines += ["self.__post_init__()"] * hasattr(cls, "__post_init__")
        exec("\n ".join(lines), scope)
        init = scope["__init__"]
        init.__defaults__ = tuple(getattr(cls, name) for name in cls._fields if hasattr(cls, name))
        init.__annotations__ = dict(cls._fields)
        init.__qualname__ = f"{cls.__qualname__}.__init__"
        cls.__init__ = init  # type: ignore[method-assign]

    def _values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self._fields)

    def __eq__(self, other: object) -> bool:
        return self._values() == other._values() if type(other) is type(self) else NotImplemented

    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for name in self._fields)
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in values if v is not None)})"


@dataclass_transform()
class Record(_Fields):
    """A mutable record."""


@dataclass_transform(frozen_default=True)
class Frozen(_Fields):
    """An immutable, hashable record."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __hash__(self) -> int:
        return hash(self._values())

    def _replace(self, **changes: object) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self._fields} | changes)
