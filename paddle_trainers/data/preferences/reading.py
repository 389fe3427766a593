"""Files to preferences. All but the choice of a shape is as for any conversation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.io.records import BadRows, RowError
from paddle_trainers.data.preferences.record import Preference
from paddle_trainers.data.preferences.shapes import PAIR_SHAPES, UNPAIRED_SHAPES
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text import flags
from paddle_trainers.data.text.reading import ConversationFile, ConversationReader, Samples
from paddle_trainers.data.text.shapes import TextShape
from paddle_trainers.errors import UserError


class PreferenceFile(ConversationFile):
    """For KTO, which takes single answers, and also pairs as two of them."""

    shapes = [*PAIR_SHAPES, *UNPAIRED_SHAPES]
    column_examples = '{"prompt": "PROMPT COLUMN", "completion": "ANSWER COLUMN", "label": "LABEL COLUMN"}'

    def _find_marks(self, samples: Samples) -> flags.MarkColumns:
        """A label says whether an answer is desirable, and never leaves it out."""
        return flags.MarkColumns([], samples)

    def _fitting_shapes(self, present: Sequence[str]) -> list[TextShape]:
        allowed = [shape for shape in self.shapes if shape.fields >= self._mapped.keys()]
        return [shape for shape in allowed if all(self._columns[name] in present for name in shape.required)][:1]

    def _read(self, values: Mapping[str, object]) -> Preference:
        row = super()._read(values)
        assert isinstance(row, Preference)
        if row.has_equal_answers:
            self.remarks["the two answers are equal, so the pair is left out"] += 1
        return row


class PairFile(PreferenceFile):
    """For DPO."""

    shapes = PAIR_SHAPES
    column_examples = (
        '{"prompt": "PROMPT COLUMN", "chosen": "BETTER ANSWER", "rejected": "WORSE ANSWER"}. For single answers with a '
        "label, set task=kto"
    )

    def _read(self, values: Mapping[str, object]) -> Preference:
        row = super()._read(values)
        if len(row.answers) != 2:
            raise RowError("it has one answer, and task=dpo needs two. For single answers, set task=kto")
        return row


class PreferenceReader(ConversationReader):
    def __init__(self, files: SplitFiles, settings: DataSettings, task: str) -> None:
        super().__init__(files, settings)
        self._file_type = PairFile if task == "dpo" else PreferenceFile

    def _open(self, path: Path) -> ConversationFile:
        return self._file_type(path, self.settings, self.bad)


def preference_task(path: Path, settings: DataSettings) -> str | None:
    """dpo or kto, by the file's first usable row. None if it holds no preferences."""
    try:
        _, first = next(iter(PreferenceFile(path, settings, BadRows())), ("", None))
    except UserError:
        return None
    if not isinstance(first, Preference):
        return None
    return "dpo" if len(first.answers) == 2 else "kto"


def has_pair_columns(path: Path, settings: DataSettings) -> bool:
    """Whether or not any row is usable."""
    try:
        PairFile(path, settings, BadRows())
    except UserError:
        return False
    return True
