import json
import time

import pytest

from paddle_trainers.api.settings.config_file import (
    MAX_CHARACTERS,
    MAX_JSON5_CHARACTERS,
    MAX_YAML_CHARACTERS,
    read_config,
)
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


def aliases(first, next_one):
    """40 values, each made of the one before."""
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {next_one.format(n)}\n" for n in range(40))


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
        ('// run\n{"a": 1, "a": 2}', "'a' is given twice"),
        ("b: &b {c: 1}\na: {<<: *b, d: 1, d: 2}", "line 2: the key 'd' is given twice"),
        ('// run\n{"a": 1,\n"b": }', "line 3, column 6: not valid JSON"),
        ('{\n"a": "C:\\data"}', "line 2, .*a backslash must be written twice"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: !!bool perhaps", "not valid YAML"),
        ("a: 1\n---\nb: 2", "line 2: not valid YAML"),
        ("a: " + "[" * 10**4, "nested deeper"),
        ("/**/" + "[" * 10**4, "nested deeper"),
        (aliases("[x, x]", "[*a{0}, *a{0}]"), "aliases stand for more than the limit"),
        (aliases("{b: 1}", "{{<<: [*a{0}, *a{0}]}}"), "aliases stand for more than the limit"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 5000}]", "aliases stand for more than the limit"),
        ("/**/" + '{"a": [' * 25, "not valid JSON|nested deeper"),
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: [007, 0x10, 2024-01-31, 1:30, off, =]", ["007", "0x10", "2024-01-31", "1:30", "off", "="]),
        ("a: [0, -3, 1_000, .5, 1e3, ~]", [0, -3, 1000, 0.5, 1000.0, None]),
        ("b: &b {c: 1, d: 1}\na: {<<: *b, d: 2}", {"c": 1, "d": 2}),
        ("```yaml\na:\xa01\n```\n", 1),
        ('// in C:\\data\n{"a": "\\ud83d\\ude00 \\\\d",}', "\U0001f600 \\d"),
        ('{"a": "two\nlines",}', "two\nlines"),
    ],
)
def test_values_stay_as_written(tmp_path, text, expected):
    (tmp_path / "config").write_text(text, encoding="utf-8")
    assert read_config(tmp_path / "config")["a"] == expected


@pytest.mark.parametrize(
    ("start", "end", "size", "message"),
    [
        ('{"a": [', "1]}", MAX_CHARACTERS, None),
        ('{"a": [', "]}", MAX_JSON5_CHARACTERS, None),
        ("a: [", "]", MAX_YAML_CHARACTERS, None),
        ('{"a": [', "]}", MAX_CHARACTERS, "can have no comments or last commas"),
        ("a: [", "]", MAX_CHARACTERS, "Write a larger one as JSON"),
        ("a: [", "]", 2 * MAX_CHARACTERS, "too large for a config"),
    ],
)
def test_a_file_at_a_size_limit_takes_seconds(tmp_path, start, end, size, message):
    (tmp_path / "config").write_text(start + "1, " * (size // 3 - 5) + end)
    began = time.process_time()
    if message is None:
        assert read_config(tmp_path / "config")["a"][0] == 1
    else:
        with pytest.raises(UserError, match=message):
            read_config(tmp_path / "config")
    assert time.process_time() - began < 20
