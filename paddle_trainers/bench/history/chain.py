"""Which ratios may be multiplied: the commits of a series as a graph, whose links are its comparisons.

Ratios are multiplied only along a path. Two pull requests against one base are two branches, so neither counts
towards the other, and reruns of one comparison are averaged into one link. Sizes are logarithms of ratios.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from paddle_trainers.bench.history.changes import LEAST_NOISE, widening
from paddle_trainers.bench.history.entries import Result

_UNKNOWN_NOISE = 0.1  # of a ratio with one run a side, as on a shared runner
_GAP_LENGTH = 1e6  # a path takes a gap only where no comparisons lead around it


@dataclass(frozen=True)
class Link:
    base: str
    candidate: str
    size: float
    variance: float
    gap: bool = False  # nothing compared these two, and they are taken to be equally fast

    def reversed(self) -> "Link":
        return replace(self, base=self.candidate, candidate=self.base, size=-self.size)


def base_node(result: Result) -> str:
    """Bases of no known commit are taken to be one and the same."""
    return (result.base and result.base.commit) or ""


def candidate_node(result: Result) -> str:
    """A result of uncommitted or unknown code is a node of its own, on which nothing builds."""
    return str(result.candidate.commit) if result.links_commits else f"result {result.id}"


class Chain:
    """`results` are oldest first, and each has a ratio of the measure."""

    def __init__(self, results: Sequence[Result], measure: str) -> None:
        measured = _measured_links(results, measure)
        self.links = measured + _bridges(results, measured)
        self._age: dict[str, int] = {}  # the order in which the nodes first appear
        for result in results:
            self._age.setdefault(base_node(result), len(self._age))
            self._age.setdefault(candidate_node(result), len(self._age))
        self._into: dict[str, list[Link]] = defaultdict(list)
        self._out_of: dict[str, list[Link]] = defaultdict(list)
        for link in self.links:
            self._into[link.candidate].append(link)
            self._out_of[link.base].append(link)

        self.root = self.line_to(candidate_node(results[0]))[0].base
        # A rerun of an old commit, or a job that finished late, is not where the project stands.
        ends = [result for result in results if not self._out_of[candidate_node(result)]]
        self.latest = (ends or results)[-1]

    def line_to(self, node: str) -> list[Link]:
        """The way to `node` in the smallest steps, which shows best where it changed."""
        line: list[Link] = []
        visited = {node}
        while True:
            links = [link for link in self._into[node] if link.base not in visited]
            if not links:
                return line[::-1]
            line.append(max(links, key=lambda link: self._age[link.base]))
            node = line[-1].base
            visited.add(node)

    def surest_path(self, start: str, end: str) -> list[Link]:
        """The way with the least noise, so one direct comparison overrules a long chain.

        It may have to go back from `start` to a base that both share. That detour becomes one link, since what
        came before `start` is not to be judged.
        """
        arrivals = self._arrivals(start)
        path = []
        while end != start:
            path.append(arrivals[end])
            end = path[-1].base
        path.reverse()

        backwards = [index for index, link in enumerate(path) if link not in self._out_of[link.base]]
        if not backwards:
            return path
        detour = path[: backwards[-1] + 2]
        size = sum(link.size for link in detour)
        variance = sum(link.variance for link in detour)
        joined = Link(start, detour[-1].candidate, size, variance, any(link.gap for link in detour))
        return [joined, *path[len(detour) :]]

    def levels(self) -> dict[str, float]:
        """Each node against the root."""
        levels = {self.root: 0.0}
        for node, link in self._arrivals(self.root).items():
            levels[node] = levels[link.base] + link.size
        return levels

    def _arrivals(self, start: str) -> dict[str, Link]:
        """The last link of the surest way to each other node, nearest first (Dijkstra's method)."""
        arrivals: dict[str, Link] = {}
        best: dict[str, Link] = {}
        distances = {start: 0.0}
        queue = [(0.0, start)]
        while queue:
            distance, node = heapq.heappop(queue)
            if distance > distances[node]:
                continue
            if node != start:
                arrivals[node] = best[node]
            for link in [*self._out_of[node], *(link.reversed() for link in self._into[node])]:
                further = distance + (_GAP_LENGTH if link.gap else link.variance)
                if further < distances.get(link.candidate, math.inf):
                    distances[link.candidate] = further
                    best[link.candidate] = link
                    heapq.heappush(queue, (further, link.candidate))
        return arrivals


def _measured_links(results: Sequence[Result], measure: str) -> list[Link]:
    reruns = defaultdict(list)
    for result, variance in zip(results, _variances(results, measure), strict=True):
        size = math.log(result.ratios[measure].value)
        reruns[base_node(result), candidate_node(result)].append((size, variance))

    links = []
    for (base, candidate), measurements in reruns.items():
        sizes, variances = np.array(measurements).T
        weights = 1 / variances
        size = float(np.average(sizes, weights=weights))
        # Reruns that disagree by more than their errors show that those were too small.
        disagreement = float(weights @ (sizes - size) ** 2) / max(len(sizes) - 1, 1)
        links.append(Link(base, candidate, size, max(disagreement, 1) / float(weights.sum())))
    return links


def _variances(results: Sequence[Result], measure: str) -> list[float]:
    """Three pairs often agree by luck, so no result is trusted more than the series' usual noise allows."""
    errors = [result.ratios[measure].standard_error for result in results]
    runs = [result.candidate.runs for result in results]
    known = [(error, count) for error, count in zip(errors, runs, strict=True) if error is not None]
    if not known:
        return [_UNKNOWN_NOISE**2] * len(results)
    errors_known, counts = np.array(known).T
    freedom = np.maximum(counts - 1, 1)
    # The variance of a few values is mostly too small: its median is that of a chi-square.
    pair_variances = errors_known**2 * counts * freedom / chdtri(freedom, 0.5)
    usual_noise = math.sqrt(np.median(pair_variances))
    factor = widening(float(freedom.sum()))

    variances = []
    for error, count in zip(errors, runs, strict=True):
        own = _UNKNOWN_NOISE if error is None else error
        variances.append(max(factor * own, factor * usual_noise / math.sqrt(count), LEAST_NOISE) ** 2)
    return variances


def _bridges(results: Sequence[Result], measured: Sequence[Link]) -> list[Link]:
    """Joins the parts that no comparison joins.

    A new base follows its nearest recorded ancestor. If git could not name one, it follows the base of the result
    before it: that result's candidate may never have been merged.
    """
    parts: dict[str, set[str]] = {}

    def join(link: Link) -> bool:
        smaller, larger = sorted((parts.setdefault(node, {node}) for node in (link.base, link.candidate)), key=len)
        if smaller is larger:
            return False
        larger.update(smaller)
        parts.update(dict.fromkeys(smaller, larger))
        return True

    for link in measured:
        join(link)
    possible = []
    for result in results:
        if result.follows and result.follows.commit in parts:
            possible.append(Link(result.follows.commit, base_node(result), 0, 0, gap=result.follows.distance > 0))
    for before, result in zip(results, results[1:], strict=False):
        possible.append(Link(base_node(before), base_node(result), 0, 0, gap=True))
    return [link for link in possible if join(link)]
