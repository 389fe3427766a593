"""A row's answers with their common start laid out once: the prompt, and any words that the answers begin with."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.data.batching.answers import AnswerRow, common_length
from paddle_trainers.data.batching.batches import IGNORE_INDEX


@dataclass(frozen=True)
class MergedRows:
    """Tokens lie end to end: a row's first sequence whole, then what each other one does not share with it.

    A target is a token with a label. Answers that have the same label at a shared token have one target there.
    """

    # An entry a token.
    ids: np.ndarray
    positions: np.ndarray
    sequence_lengths: np.ndarray
    # An entry a sequence.
    lengths: np.ndarray
    shared_lengths: np.ndarray
    # Each sequence's tokens in order, as places in `ids`.
    paths: list[np.ndarray]
    # An entry a target.
    target_tokens: np.ndarray
    target_labels: np.ndarray
    # An entry for each label of each sequence.
    label_targets: np.ndarray
    label_sequences: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[AnswerRow], length_limits: Collection[int] = ()) -> "MergedRows":
        """Sequences on either side of one of `length_limits` share nothing, since the model reads them differently."""
        answers = [answer for row in rows for answer in row]
        shared = [length for row in rows for length in _shared_lengths(row, length_limits)]
        lengths = np.array([len(answer.input_ids) for answer in answers])
        own_lengths = lengths - shared
        starts = own_lengths.cumsum() - own_lengths
        row_starts = np.repeat(starts[:: len(rows[0])], len(rows[0]))
        paths = [
            np.concatenate([row_start + np.arange(common), start + np.arange(own)])
            for row_start, common, start, own in zip(row_starts, shared, starts, own_lengths, strict=True)
        ]

        labels = np.concatenate([answer.labels for answer in answers])
        labelled = labels != IGNORE_INDEX
        tokens_and_labels = np.column_stack([np.concatenate(paths), labels])[labelled]
        targets, label_targets = np.unique(tokens_and_labels, axis=0, return_inverse=True)
        return cls(
            ids=np.concatenate([answer.input_ids[common:] for answer, common in zip(answers, shared, strict=True)]),
            positions=np.concatenate([np.arange(*span) for span in zip(shared, lengths, strict=True)]),
            sequence_lengths=np.repeat(lengths, own_lengths),
            lengths=lengths,
            shared_lengths=np.array(shared),
            paths=paths,
            target_tokens=targets[:, 0].copy(),
            target_labels=targets[:, 1].copy(),
            label_targets=label_targets.ravel(),
            label_sequences=np.repeat(np.arange(len(answers)), lengths)[labelled],
        )

    def sum_by_sequence(self, target_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.label_sequences, target_values[self.label_targets])

    def sum_by_target(self, sequence_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.label_targets, sequence_values[self.label_sequences])


def merged_length(row: AnswerRow) -> int:
    return sum(len(answer.input_ids) for answer in row) - sum(_shared_lengths(row))


def _shared_lengths(row: AnswerRow, length_limits: Collection[int] = ()) -> list[int]:
    """How many tokens each sequence takes from the row's first."""
    first, *others = (answer.input_ids for answer in row)
    shared = [0]
    for ids in others:
        is_read_alike = all((len(ids) > limit) == (len(first) > limit) for limit in length_limits)
        shared.append(common_length(first, ids) if is_read_alike else 0)
    return shared
