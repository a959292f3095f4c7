"""Turns a preset and the user's overrides into the settings that they may mean.

A recipe is all the settings of one net that differ from those of `Settings`. A preset is one
recipe, or has lists of them by name, among which `fit` chooses. Sources add lists of their own.
"""

import json
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from ..checks import check_choice
from ..encoding import registry
from .settings import Settings, storable

# These settings have a value 'auto' of their own. Where a preset is one recipe, a user's 'auto'
# means that value, and not the preset's.
HAVE_AUTO = ('weight_decay', 'consistency', 'feature_dropout', 'scaling')


@cache
def all_presets() -> dict[str, Any]:
    """Returns the content of `presets.json`, by the name of each preset."""
    return json.loads(resources.files(__package__).joinpath('presets.json').read_text())


class Call(NamedTuple):
    """What an estimator was told.

    Attributes:
        overrides: The checked settings that replace the preset's.
        candidates: The recipes that a problem may get, in lists by name.
    """

    preset: str
    overrides: dict[str, Any]
    candidates: dict[str, list[Settings]]

    @property
    def lead(self) -> Settings:
        """The first recipe of the first list, which stands for the settings that all share."""
        return next(iter(self.candidates.values()))[0]

    def stored(self) -> dict[str, Any]:
        """Returns the preset's name and the overrides, as a file holds them."""
        return {'preset': self.preset} | storable(self.overrides)

    def common_settings(self) -> dict[str, Any]:
        """Returns the leading net's settings, with 'auto' for those that depend on the problem."""
        leads = [vars(recipes[0]) for recipes in self.candidates.values()]
        varying = [key for key in leads[0] if any(lead[key] != leads[0][key] for lead in leads)]
        return leads[0] | dict.fromkeys(varying, 'auto')


def read_call(preset: str, given: dict[str, Any]) -> Call:
    """Checks a preset's name and the `given` settings. 'auto' leaves a setting to the preset."""
    preset = check_choice('preset', preset, all_presets())
    entry = all_presets()[preset]
    is_recipe = 'net' in entry
    overrides = {}
    for name, value in given.items():
        is_auto = isinstance(value, str) and value == 'auto' and hasattr(Settings, name)
        if not is_auto or (is_recipe and name in HAVE_AUTO):
            overrides[name] = Settings.check(name, value)
    if is_recipe:
        settings = Settings(**entry | overrides)
        return Call(preset, overrides, {settings.net: [settings]})

    for source in registry.SOURCES:
        entry = entry | source.presets.get(preset, {})
    nets = {name: recipes[0]['net'] for name, recipes in entry.items()}
    changes = dict(overrides)
    if 'net' in overrides:  # That net is trained alone.
        net = check_choice('net', changes.pop('net'), dict.fromkeys(nets.values()))
        entry = {name: entry[name] for name in entry if nets[name] == net}
        entry = {name: [each for each in entry[name] if each['net'] == net] for name in entry}
        changes = {'try_without_edges': False, 'linear': False} | changes
    else:
        entry = {name: entry[name] for name in entry if nets[name] != 'paper'}
    candidates = {name: [Settings(**each | changes) for each in entry[name]] for name in entry}
    return Call(preset, overrides, candidates)
