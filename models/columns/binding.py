"""Finds the input column for each of a model's features, by name."""

import re
from collections.abc import Collection, Mapping, Sequence

from scorebeam.errors import RequestError, listed, nearest
from scorebeam.models.columns.feature import Feature
from scorebeam.wording import setting


def bind_features(
    features: Sequence[Feature],
    columns: Collection[str],
    bind: Mapping[str, str] | None = None,
    allow_missing: Collection[str] = (),
) -> dict[str, str]:
    """Maps feature names to column names, leaving out the features that may be missing."""
    available = set(columns)
    spaced = [column for column in available if " " in column]
    bound, absent = {}, []
    for feature in features:
        name = bind.get(feature.name, feature.name) if bind else feature.name
        if spaced and feature.underscored and name == feature.name and "_" in name:
            name = _spelled_with_spaces(name, [*spaced, *available & {name}])
        if name in available:
            bound[feature.name] = name
        elif feature.required or feature.name not in allow_missing:
            absent.append((feature, name))
    if absent:
        raise RequestError(_explain_absence(absent, sorted(available - set(bound.values()))))
    return bound


def _spelled_with_spaces(name: str, columns: list[str]) -> str:
    matches = sorted(column for column in columns if column.replace(" ", "_") == name)
    if len(matches) > 1:
        raise RequestError(
            f'The columns {listed(matches)} all match the feature "{name}", since the model '
            "saves spaces as underscores. Rename or remove the one that it was not trained on."
        )
    return matches[0] if matches else name


def _explain_absence(absent: Sequence[tuple[Feature, str]], spare: Sequence[str]) -> str:
    feature, name = absent[0]
    others = f" (nor {listed(name for _, name in absent[1:])})" if absent[1:] else ""
    close = nearest(name, spare)
    found = f'The nearest is "{close}".' if close else f"Unused columns: {listed(spare)}."
    remedy = f"Name the right column with {setting('bind', {feature.name: 'COLUMN'})}"
    if re.fullmatch(r"(f|x|Column_)?\d+", feature.name):
        remedy = "The model saved no feature names: list them in training order with "
        remedy += setting("features", ["A", "B"])
    elif not feature.required:
        remedy += f", or score without it with {setting('allow_missing', [feature.name])}"
    return f'The input has no column "{name}"{others}, which the model needs. {found}\n{remedy}.'
