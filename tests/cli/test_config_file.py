import json

import pytest

from paddle_trainers.cli.config_file import read_config
from paddle_trainers.errors import UserError

SETTINGS = {
    "rate": 3e-5,
    "steps": 10,
    "on": True,
    "save": "no",
    "name": "007",
    "prompt": "回答问题 // {src},]",
    "x": None,
}
YAML = "# run\nrate: 3e-5\nsteps: 10\non: true\nsave: no\nname: 007\nprompt: 回答问题 // {src},]\nx:\n"
JSON = json.dumps(SETTINGS, ensure_ascii=False, indent="\t")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.yaml", YAML), ("a", YAML), ("a.json", JSON), ("a.json", "// run\n" + JSON[:-1] + ", /* end */}")],
    ids=["yaml", "no suffix", "json", "json with comments"],
)
def test_every_spelling_gives_the_same_settings(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    settings = read_config(tmp_path / name)
    assert settings == SETTINGS and type(settings["steps"]) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        ("a: 1\na: 2", "'a' is given twice"),
        ('{"a": 1\n"b": 2}', "line 2, column 1: not valid JSON"),
        ("a: 1\n\tb: 2", "line 2: not valid YAML"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("[1]", "holds a list"),
        ("", "is empty"),
        ("a: &a [*a]", "nested deeper"),
        ("[" * 10**5, "nested deeper"),
        (None, "Cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(UserError, match=message):
        read_config(tmp_path / "config")
