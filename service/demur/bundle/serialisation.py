"""Fitted records as the named arrays of head.npz, with every shape checked on the way in.

A `Schema` says under which key each field of a record is stored, and what shape it has. A shape
names its axes, and one name must stand for one length throughout a bundle.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
Fitted = TypeVar("Fitted")


class MalformedError(Exception):
    """A bundle's contents do not fit together."""


class ArrayReader:
    """The arrays of one bundle, and the lengths of the axes that have been met so far."""

    def __init__(self, arrays: Arrays, lengths: Mapping[str, int]) -> None:
        self._arrays = arrays
        self._lengths = dict(lengths)

    def array(self, key: str, axes: str) -> NDArray[Any]:
        """Return an array, whose shape must fit `axes`: the axes' names, parted by spaces.

        Raises:
            MalformedError: The array is missing, holds no numbers, or has another shape.
        """
        if key not in self._arrays:
            raise MalformedError(f"the array {key} is missing")
        array = self._arrays[key]
        if not np.issubdtype(array.dtype, np.number):
            raise MalformedError(f"the array {key} does not hold numbers")
        names = axes.split()
        for name, length in zip(names, array.shape, strict=False):
            self._lengths.setdefault(name, length)
        expected = tuple(self._lengths.get(name, name) for name in names)
        if array.shape != expected:
            raise MalformedError(f"the array {key} is shaped {array.shape}, not {expected}")
        return array

    def has(self, key: str) -> bool:
        """Return whether the bundle holds an array that it need not."""
        return key in self._arrays

    def tensor(self, key: str, axes: str) -> Tensor:
        """Return an array as a tensor, in the precision in which it was stored."""
        return torch.from_numpy(self.array(key, axes))

    def with_lengths(self, **lengths: int) -> "ArrayReader":
        """Return a reader that knows some more axes, and keeps what it learns to itself."""
        return ArrayReader(self._arrays, self._lengths | lengths)


@dataclass(frozen=True)
class Stored:
    """One tensor's key, and the names of its axes."""

    key: str
    axes: str


class Schema(Generic[Fitted]):
    """The stored form of one kind of record.

    Args:
        kind: The record's class.
        fields: For each of its fields, a tensor's stored form or another record's schema.
    """

    def __init__(self, kind: Callable[..., Fitted], **fields: "Stored | Schema[Any]") -> None:
        self._kind = kind
        self._fields = fields

    def read(self, reader: ArrayReader, prefix: str) -> Fitted:
        """Return the record whose keys start with `prefix`."""
        values: dict[str, Any] = {}
        for name, stored in self._fields.items():
            if isinstance(stored, Schema):
                values[name] = stored.read(reader, prefix)
            else:
                values[name] = reader.tensor(f"{prefix}.{stored.key}", stored.axes)
        return self._kind(**values)

    def write(self, record: Fitted, prefix: str) -> Arrays:
        """Return a record's arrays, under keys that start with `prefix`."""
        arrays: Arrays = {}
        for name, stored in self._fields.items():
            value = getattr(record, name)
            if isinstance(stored, Schema):
                arrays |= stored.write(value, prefix)
            else:
                arrays[f"{prefix}.{stored.key}"] = as_array(value)
        return arrays


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor on any device as an array."""
    return tensor.cpu().numpy()
