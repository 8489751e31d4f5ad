"""The three ways to make a bundle. Each hands over to the recipe of the task."""

from pathlib import Path
from typing import Any, Protocol

import torch

from demur.bundle.contents import Bundle
from demur.bundle.locations import check_destination
from demur.bundle.store import read_bundle
from demur.errors import DemurError
from demur.export.config import (
    CalibrateConfig,
    ExportConfig,
    SharedOptions,
    UpdateConfig,
    takes_arguments_of,
)
from demur.export.recipes import classification, regression
from demur.runtime.devices import choose_device
from demur.system.spelling import option


class Recipe(Protocol):
    """A module that makes the bundles of one task. Each function writes to the config's `out`."""

    OWN_OPTIONS: frozenset[str]
    """Those that it takes and some other task does not."""

    def export(self, config: ExportConfig, device: torch.device) -> Bundle[Any, Any]: ...

    def calibrate(self, old: Any, config: CalibrateConfig, device: torch.device) -> Any: ...

    def update(self, old: Any, config: UpdateConfig, device: torch.device) -> Any: ...


RECIPES: dict[str, Recipe] = {"classification": classification, "regression": regression}


@takes_arguments_of(ExportConfig)
def export_bundle(config: ExportConfig) -> Bundle[Any, Any]:
    """Fit on `data`, calibrate on images that the network never saw, and write the bundle `out`.

    The arguments are the attributes of `ExportConfig`, named as the options of `demur export` are.

    Raises:
        ModelError: The network cannot be loaded or taken apart, or does not fit the images.
        DataError: The images cannot be read, or cannot show a rate that was asked for.
        BundleError: `out` cannot be written.
    """
    check_destination(Path(config.out))
    return _recipe(config.task, config).export(config, choose_device(config.device))


@takes_arguments_of(CalibrateConfig)
def calibrate_bundle(config: CalibrateConfig) -> Bundle[Any, Any]:
    """Tune a bundle and set its thresholds again, on new images or for new rates.

    The arguments are the attributes of `CalibrateConfig`.

    Raises:
        DataError: The images cannot be read, or cannot show a rate that was asked for.
        BundleError: `bundle` cannot be read, or `out` cannot be written.
    """
    check_destination(Path(config.out))
    old = read_bundle(config.bundle)
    recipe = _recipe(old.manifest.task, config)
    new: Bundle[Any, Any] = recipe.calibrate(old, config, choose_device(config.device))
    return new


@takes_arguments_of(UpdateConfig)
def update_bundle(config: UpdateConfig) -> Bundle[Any, Any]:
    """Add `data` to the covariance, as if it had been there at export, and calibrate again.

    The arguments are the attributes of `UpdateConfig`.

    Raises:
        DataError: The images cannot be read, are in the covariance already, or cannot show a rate.
        BundleError: `bundle` cannot be read or updated, or `out` cannot be written.
    """
    check_destination(Path(config.out))
    old = read_bundle(config.bundle)
    recipe = _recipe(old.manifest.task, config)
    new: Bundle[Any, Any] = recipe.update(old, config, choose_device(config.device))
    return new


def _recipe(task: str, options: SharedOptions) -> Recipe:
    """Return a task's recipe, and refuse any option that is only for other tasks."""
    if task not in RECIPES:
        raise DemurError(f"{option('task')} is one of {tuple(RECIPES)}, not {task!r}.")
    recipe = RECIPES[task]
    for name in options.given():
        takers = [other for other in RECIPES if name in RECIPES[other].OWN_OPTIONS]
        if takers and task not in takers:
            tasks = " or ".join(option("task", other) for other in takers)
            raise DemurError(f"{option(name)} is for {tasks}, not {task}: leave it out.")
    return recipe
