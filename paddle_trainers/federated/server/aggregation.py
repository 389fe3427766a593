"""The server's arithmetic: who is grouped with whom, and how updates and states are mixed. Imports no Paddle."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paddle_trainers.federated.messages import Arrays
from paddle_trainers.federated.server.state import ClientGroups

_CHUNK = 2**16  # values of each update that exist as float64 at once


def cosine_distances(deltas: Sequence[Arrays]) -> np.ndarray:
    """1 - the cosine of each two updates, flattened. An update of zeros is at distance 1 from every other."""
    products = np.zeros((len(deltas), len(deltas)))
    for name in sorted(deltas[0]):
        flat = [delta[name].ravel() for delta in deltas]
        for start in range(0, len(flat[0]), _CHUNK):
            rows = np.array([values[start : start + _CHUNK] for values in flat], np.float64)
            products += rows @ rows.T
    norms = np.sqrt(products.diagonal()).clip(min=1e-150)
    distances = (1 - products / np.outer(norms, norms)).clip(0, 2)
    np.fill_diagonal(distances, 0)
    return distances


def clusters(names: Sequence[str], distances: np.ndarray, count: int) -> ClientGroups:
    """Each client's cluster, by agglomeration with average linkage."""
    from sklearn.cluster import AgglomerativeClustering  # takes a second, which a client's process need not pay

    if count >= len(names):
        return {name: [name] for name in names}
    labels = AgglomerativeClustering(count, metric="precomputed", linkage="average").fit_predict(distances)
    groups = {}
    for name, label in zip(names, labels, strict=True):
        groups[name] = [names[index] for index in np.flatnonzero(labels == label)]
    return groups


def rankings(names: Sequence[str], distances: np.ndarray) -> ClientGroups:
    """For each client: itself, then the others from the nearest on."""
    itself_first = distances - np.eye(len(names))
    orders = np.argsort(itself_first, axis=1, kind="stable")
    return {name: [names[index] for index in order] for name, order in zip(names, orders, strict=True)}


def contrast_peers(ranking: Sequence[str], group: Collection[str], most: int) -> tuple[list[str], list[str]]:
    """The positives, which are the nearest in the client's group, and the negatives: the farthest, less the group."""
    others = ranking[1:]
    positives = [name for name in others if name in group][:most]
    negatives = [name for name in others[-most:] if name not in group]
    return positives, negatives


def aggregate(
    models: Mapping[str, Arrays],
    deltas: Mapping[str, Arrays],
    examples: Mapping[str, int],
    groups: Mapping[str, Collection[str]],
    inside: float = 1.0,
    outside: float = 0.0,
) -> dict[str, Arrays]:
    """For each client i of `groups`, theta_i + sum_j a_ij delta_j / sum_j a_ij.

    a_ij is j's examples, times `inside` if j is in i's group and `outside` if not.
    """
    mean_deltas: dict[tuple[float, ...], Arrays] = {}  # clients of one cluster get the same one
    updated = {}
    for client, group in groups.items():
        weights = [examples[other] * (inside if other in group else outside) for other in deltas]
        fractions = tuple(weight / sum(weights) for weight in weights)
        if fractions not in mean_deltas:
            mean_deltas[fractions] = weighted_sum(list(deltas.values()), fractions)
        mean_delta = mean_deltas[fractions]
        updated[client] = {name: array + mean_delta[name] for name, array in models[client].items()}
    return updated


def weighted_sum(terms: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    """A term of weight 0 may have other parameters than the rest, as a client of another group does."""
    total: Arrays = {}
    for term, weight in zip(terms, weights, strict=True):
        if not weight:
            continue
        for name, array in term.items():
            if name in total:
                total[name] += np.float32(weight) * array
            else:
                total[name] = np.float32(weight) * array
    return total


def mixed_states(states: Sequence[np.ndarray], primary_weight: float, seed: int) -> np.ndarray:
    """Row m is `primary_weight` x a drawn client's row m, and the others' in equal parts. Zeros pad the shorter."""
    if len(states) == 1:
        primary_weight = 1.0
        other_weight = 0.0
    else:
        other_weight = (1 - primary_weight) / (len(states) - 1)
    rows, _, width = states[0].shape
    length = max(client_states.shape[1] for client_states in states)
    primaries = np.random.RandomState(seed).randint(len(states), size=rows)
    mixed = np.zeros((rows, length, width), np.float32)
    for client, client_states in enumerate(states):
        weights = np.where(primaries == client, primary_weight, other_weight).astype(np.float32)
        mixed[:, : client_states.shape[1]] += weights[:, None, None] * client_states
    return mixed
