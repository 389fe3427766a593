"""The server's arithmetic: who is grouped with whom, and how updates and states are mixed. Imports no Paddle."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paddle_trainers.federated.messages import Arrays

_CHUNK = 2**16


def distances(deltas: Sequence[Arrays]) -> np.ndarray:
    """1 - the cosine of each two updates, flattened. An update of zeros is at distance 1 from every other."""
    products = np.zeros((len(deltas), len(deltas)))
    for name in sorted(deltas[0]):
        flat = [delta[name].ravel() for delta in deltas]
        for start in range(0, len(flat[0]), _CHUNK):
            rows = np.array([values[start : start + _CHUNK] for values in flat], np.float64)
            products += rows @ rows.T
    lengths = np.sqrt(products.diagonal()).clip(min=1e-150)
    return (1 - products / np.outer(lengths, lengths)).clip(0, 2) * (1 - np.eye(len(deltas)))


def clusters(names: Sequence[str], apart: np.ndarray, count: int) -> dict[str, list[str]]:
    """Each client's cluster, by agglomeration with average linkage."""
    from sklearn.cluster import AgglomerativeClustering

    if count >= len(names):
        return {name: [name] for name in names}
    found = AgglomerativeClustering(count, metric="precomputed", linkage="average").fit_predict(apart)
    return {name: [names[i] for i in np.flatnonzero(found == own)] for name, own in zip(names, found, strict=True)}


def rankings(names: Sequence[str], apart: np.ndarray) -> dict[str, list[str]]:
    """For each client: itself, then the others from the nearest on."""
    orders = np.argsort(apart - np.eye(len(names)), axis=1, kind="stable")
    return {name: [names[i] for i in order] for name, order in zip(names, orders, strict=True)}


def contrast_peers(ranking: Sequence[str], group: Collection[str], most: int) -> tuple[list[str], list[str]]:
    """The positives, which are the nearest in the client's group, and the negatives: the farthest, less the group."""
    others = ranking[1:]
    return [name for name in others if name in group][:most], [name for name in others[-most:] if name not in group]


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
    mixes: dict[tuple[float, ...], Arrays] = {}
    moved = {}
    for client, group in groups.items():
        weights = [examples[other] * (inside if other in group else outside) for other in deltas]
        if (shares := tuple(weight / sum(weights) for weight in weights)) not in mixes:
            mixes[shares] = weighted_sum(list(deltas.values()), shares)
        moved[client] = {name: array + mixes[shares][name] for name, array in models[client].items()}
    return moved


def weighted_sum(parts: Sequence[Arrays], shares: Sequence[float]) -> Arrays:
    total = {name: np.zeros_like(array) for name, array in parts[0].items()}
    for part, share in zip(parts, shares, strict=True):
        for name in total if share else ():
            total[name] += np.float32(share) * part[name]
    return total


def mixed_states(states: Sequence[np.ndarray], primary_weight: float, seed: int) -> np.ndarray:
    """Row m is `primary_weight` x a drawn client's row m, and the others' in equal shares. Zeros pad the shorter."""
    rows, _, width = states[0].shape
    primaries = np.random.RandomState(seed).randint(len(states), size=rows)
    own, other = (primary_weight, (1 - primary_weight) / (len(states) - 1)) if states[1:] else (1.0, 0.0)
    mixed = np.zeros((rows, max(part.shape[1] for part in states), width), np.float32)
    for number, part in enumerate(states):
        mixed[:, : part.shape[1]] += np.where(primaries == number, own, other).astype(np.float32)[:, None, None] * part
    return mixed
