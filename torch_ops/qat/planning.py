"""Decides which recipe each layer gets, from the arguments of `prepare`. It changes nothing."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from torch import nn

from torch_ops._core import checks
from torch_ops.qat import select, siblings
from torch_ops.qat.modules.wrappers import plain_name
from torch_ops.qat.recipes import Recipe, recipe_of
from torch_ops.qat.select import Weight

# From patterns to recipes. The first pattern that matches a layer decides.
Rules = dict[str, Recipe | None]
_EVERY_LAYER = "*"


class Choice(NamedTuple):
    weight: Weight
    recipe: Recipe


class Plan(NamedTuple):
    chosen: list[Choice]
    left: list[Weight]  # the weights that a user would expect to be rounded, but that cannot be


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.prepare: {reason}")


def _check_patterns(model: nn.Module, argument: str, patterns: Iterable[object]) -> None:
    names = [name for name, _ in model.named_modules()]
    for pattern in patterns:
        if not isinstance(pattern, str):
            each = "each of ignore" if argument == "ignore" else "each key of recipe"
            checks.reject_type("qat.prepare", each, "a string", pattern)
        try:
            is_used = any(select.matches(pattern, name) for name in names)
        except re.error as error:
            _refuse(f"{argument} has a bad pattern, {pattern!r}: {error}")
        if not is_used:
            example = plain_name(names[len(names) // 2])
            _refuse(
                f"{argument} has {pattern!r}, which matches no module. Names look like {example!r}"
            )


def rules_of(model: nn.Module, recipe: object) -> Rules:
    """Checks the `recipe` argument, and returns it as a dict."""
    if not isinstance(recipe, Mapping):
        return {_EVERY_LAYER: recipe_of(recipe, "recipe")}
    _check_patterns(model, "recipe", recipe)
    rules = {
        pattern: None if value is None else recipe_of(value, f"recipe[{pattern!r}]")
        for pattern, value in recipe.items()
    }
    if not any(rules.values()):
        _refuse("recipe gives no pattern a recipe, so there is nothing to round")
    return rules


def ignored_by(model: nn.Module, ignore: object) -> Sequence[str]:
    """Checks the `ignore` argument, and returns it as a list."""
    patterns = [ignore] if isinstance(ignore, str) else () if ignore is None else ignore
    if not isinstance(patterns, Iterable):
        checks.reject_type("qat.prepare", "ignore", "a list of names and patterns", ignore)
    patterns = list(patterns)
    _check_patterns(model, "ignore", patterns)
    return patterns


def _check_used(rules: Rules, offers: Iterable[list[str]], weights: list[Weight]) -> None:
    """Refuses a pattern that has no effect, given the patterns that apply to each layer."""
    winners, losers = set[str](), dict[str, str]()
    for first, *others in filter(None, offers):
        winners.add(first)
        losers |= dict.fromkeys(others, first)
    for pattern in (pattern for pattern in rules if pattern not in {*winners, _EVERY_LAYER}):
        if pattern in losers:
            _refuse(
                f"recipe has {pattern!r}, whose layers an earlier pattern takes: put it before "
                f"{losers[pattern]!r}"
            )
        if rules[pattern] is not None:
            left = (w for w in weights if w.reason and select.matches(pattern, w.layer))
            example = next((f" ({w.name}: {w.reason})" for w in left), "")
            _refuse(f"recipe has {pattern!r}, which matches no weight that can be rounded{example}")


def _check_siblings(recipes: Mapping[str, Recipe | None]) -> None:
    fused: dict[object, dict[str, Recipe | None]] = collections.defaultdict(dict)
    for layer, recipe in recipes.items():
        fused[siblings.group_of(plain_name(layer))][plain_name(layer)] = recipe
    for group in fused.values():
        if len({*group.values()}) > 1:
            *names, last = group
            _refuse(
                f"servers fuse {', '.join(names)} and {last} into one layer, so recipe must treat "
                "them alike"
            )


def plan(model: nn.Module, rules: Rules, ignore: Sequence[str]) -> Plan:
    usual = {weight.module for weight in select.weights(model, ignore) if weight.reason is None}
    named = {
        module
        for layer, module in model.named_modules()
        if any(recipe and select.names(pattern, layer) for pattern, recipe in rules.items())
    }
    weights = list(select.weights(model, ignore, named))
    # Experts have two weights, which are rounded together or not at all.
    spared = {weight.module for weight in weights if weight.reason and len(weight.shape) == 3}
    open_ = [weight for weight in weights if weight.reason is None and weight.module not in spared]

    def patterns_for(weight: Weight) -> list[str]:
        return [
            pattern
            for pattern, recipe in rules.items()
            if (select.matches if weight.module in usual or not recipe else select.names)(
                pattern, weight.layer
            )
        ]

    offers = {weight.layer: patterns_for(weight) for weight in open_}
    _check_used(rules, offers.values(), weights)
    recipes = {layer: rules[found[0]] if found else None for layer, found in offers.items()}
    _check_siblings(recipes)
    chosen = [Choice(weight, recipe) for weight in open_ if (recipe := recipes[weight.layer])]
    left = [weight for weight in weights if weight.reason and not weight.is_expected]
    if not chosen:
        example = f" ({left[0].name}: {left[0].reason})" if left else ""
        _refuse(f"model has no nn.Linear and no experts to quantize{example}")

    def is_wanted(weight: Weight) -> bool:
        return bool(next((r for p, r in rules.items() if select.matches(p, weight.layer)), None))

    return Plan(chosen, [*filter(is_wanted, left)])
