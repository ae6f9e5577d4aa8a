"""What the public objects that can be closed have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod

from typing_extensions import Self

from .._safe.handle import Unique


class Closing(Unique, ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
