"""Remember which image was used for what, so that no rate rests on an image that helped to fit it.

Duplicates are not independent, and nor are the members of one group, so one use of any of them
counts for all.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.errors import DataError
from demur.system.spelling import option

_FEWEST_IMAGES = 5

Digests = NDArray[np.uint32]
Mask = NDArray[np.bool_]

log = logging.getLogger("demur")


class Images(Protocol):
    """Any table with a row for each image."""

    @property
    def examples(self) -> Sequence[Example]: ...

    @property
    def digests(self) -> Digests: ...


class SelectableImages(Images, Protocol):
    """Such a table, from which rows can be chosen."""

    def rows(self, which: Mask, /) -> Self: ...


class Identities(NamedTuple):
    """The least that says which images were used."""

    examples: Sequence[Example]
    digests: Digests

    @classmethod
    def none(cls) -> "Identities":
        """Return those of no image."""
        return cls([], np.empty(0, np.uint32))


AnyImages = TypeVar("AnyImages", bound=SelectableImages)


class Role(Enum):
    """What an image can be used for."""

    FITTING = auto()
    """It shaped the weights, the covariance or what is familiar."""
    TUNING = auto()
    """It chose a setting, such as the temperature."""
    CALIBRATION = auto()
    """It set the thresholds."""
    FOREIGN = auto()
    """It taught the flag what is not familiar."""


@dataclass(frozen=True)
class DataLedger:
    """The fingerprints of the images and groups that have had each role."""

    used: Mapping[Role, Digests] = field(default_factory=dict)

    def fingerprints(self, *roles: Role) -> Digests:
        """Return those of everything that has had any of these roles."""
        none = np.empty(0, np.uint32)
        return np.concatenate([self.used.get(role, none) for role in roles])

    def record(self, role: Role, *parts: Images) -> Self:
        """Return the ledger with more images in a role."""
        added = [fingerprints(part) for part in parts]
        joined = np.unique(np.concatenate([self.fingerprints(role), *added]))
        return type(self)({**self.used, role: joined})

    def inherit(self, role: Role, earlier: Self) -> Self:
        """Return the ledger with the images too that had a role in an earlier one."""
        joined = np.union1d(self.fingerprints(role), earlier.fingerprints(role))
        return type(self)({**self.used, role: joined})

    def forget(self, role: Role) -> Self:
        """Return the ledger with no image in a role."""
        return type(self)({other: used for other, used in self.used.items() if other != role})

    def overlaps(self, images: Images, *roles: Role) -> Mask:
        """Return which images have had one of these roles, or share a group with one that has."""
        used = self.fingerprints(*roles)
        groups = group_digests(images)
        recorded = np.isin(images.digests, used) | np.isin(groups, used)
        return np.isin(groups, groups[recorded])

    def drop_leaked(self, images: AnyImages, *roles: Role) -> AnyImages:
        """Return the calibration images that have had none of these roles, and log the others.

        Raises:
            DataError: Too few are left.
        """
        leaked = self.overlaps(images, *roles)
        if np.sum(~leaked) < _FEWEST_IMAGES:
            raise _too_few_left(leaked)
        if leaked.any():
            first = images.examples[int(leaked.argmax())]
            name = f"{first.name}, of the group {first.group!r}" if first.group else first.name
            log.warning(
                "Left out %d images that the bundle has learnt from, such as %s", leaked.sum(), name
            )
        return images.rows(~leaked)


def digest(content: bytes | memoryview) -> int:
    """Return 32 bits of a hash. A bundle keeps one an image, and a collision only drops one."""
    return int.from_bytes(hashlib.sha256(content).digest()[:4])


def fingerprints(images: Images) -> Digests:
    """Return what a ledger keeps of some images: their digests, and their groups'."""
    return np.union1d(images.digests, group_digests(images))


def group_digests(images: Images) -> Digests:
    """Return a digest of each image's group. An image without a group is a group of its own."""
    groups = images.digests.copy()
    for row, example in enumerate(images.examples):
        if example.group:
            groups[row] = digest(example.group.encode())
    return groups


def one_per_group(images: AnyImages) -> AnyImages:
    """Return one image, as good as drawn at random, of each group and each set of duplicates."""
    candidates = np.argsort(images.digests, kind="stable")
    for keys in (images.digests, group_digests(images)):
        _, firsts = np.unique(keys[candidates], return_index=True)
        candidates = candidates[np.sort(firsts)]
    chosen = np.zeros(len(images.digests), bool)
    chosen[candidates] = True
    return images.rows(chosen)


def _too_few_left(leaked: Mask) -> DataError:
    if not leaked.any():
        return DataError("There are too few readable calibration images: give at least 20.")
    return DataError(
        f"The calibration images are also in {option('data')}, or share its groups: give images "
        "that neither the network nor the bundle was fitted on."
    )
