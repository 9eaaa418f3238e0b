"""The multiple-choice knapsack: one option for each item, at the least total cost within a budget."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convert.arrays import Array

_BUCKETS = 4096  # partial choices that are kept, spread evenly over the sizes that they can have
_PRICE_RANGE, _BISECTIONS = (-120.0, 20.0), 40  # the natural logarithm of the cost of a byte


class Options(NamedTuple):
    sizes: Array
    costs: Array


def cheapest_choice(items: Sequence[Options], budget: int) -> list[int]:
    """The number of each item's option. The smallest options together must fit."""
    least = [int(item.sizes.min()) for item in items]
    room = min(budget, sum(int(item.sizes.max()) for item in items)) - sum(least)
    price = _price(items, budget)
    order = sorted(range(len(items)), key=lambda number: -items[number].sizes.max())  # small ones fill the last gap
    sizes, costs = np.zeros(1, np.int64), np.zeros(1)  # of the partial choices
    kept_by_item = []
    for number in order:
        sizes = (sizes[:, None] + (items[number].sizes - least[number])).ravel()
        costs = (costs[:, None] + items[number].costs).ravel()
        kept = _best_of_each_bucket(sizes, costs + price * sizes, room)
        sizes, costs = sizes[kept], costs[kept]
        kept_by_item.append(kept)
    choice = [0] * len(items)
    partial = int(costs.argmin())
    for number, kept in zip(reversed(order), reversed(kept_by_item), strict=True):
        partial, choice[number] = divmod(int(kept[partial]), len(items[number].sizes))
    return _filled(items, choice, budget)


def _price(items: Sequence[Options], budget: int) -> float:
    """What a byte is worth: the least price at which each item's best bargain leaves the total within the budget."""
    width = max((len(item.sizes) for item in items), default=1)
    sizes, costs = np.zeros((len(items), width), np.int64), np.full((len(items), width), np.inf)
    for number, item in enumerate(items):
        sizes[number, : len(item.sizes)], costs[number, : len(item.costs)] = item
    low, high = _PRICE_RANGE
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        bargains = (costs + np.exp(middle) * sizes).argmin(axis=1)
        total = sizes[np.arange(len(items)), bargains].sum()
        low, high = (middle, high) if total > budget else (low, middle)
    return float(np.exp(high))


def _best_of_each_bucket(sizes: Array, scores: Array, room: int) -> Array:
    """The index of the lowest score in each bucket of sizes, in the order of the sizes."""
    fitting = np.flatnonzero(sizes <= room)
    buckets, scores = sizes[fitting] * _BUCKETS // (room + 1), scores[fitting]
    best = np.full(_BUCKETS, np.inf)
    np.minimum.at(best, buckets, scores)
    is_best = scores == best[buckets]
    first_of_each = np.unique(buckets[is_best], return_index=True)[1]
    kept: Array = fitting[is_best][first_of_each]
    return kept


def _filled(items: Sequence[Options], choice: list[int], budget: int) -> list[int]:
    """Spend what the buckets' width has left over."""
    left = budget - sum(int(item.sizes[option]) for item, option in zip(items, choice, strict=True))
    for number, item in enumerate(items):
        growth = item.sizes - item.sizes[choice[number]]
        best = int(np.where(growth <= left, item.costs, np.inf).argmin())
        if item.costs[best] < item.costs[choice[number]]:
            choice[number], left = best, left - int(growth[best])
    return choice
