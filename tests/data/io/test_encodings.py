"""A file in any usual encoding gives the text of the clean file, and a guess is never silent."""

import codecs
import json

import pytest

from paddle_trainers.data.io.encodings import detect_encoding, read_lines
from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import BadRows, ReadOptions
from paddle_trainers.errors import UserError

SENTENCES = {
    "Czech": ("windows-1250", ["Kde je nejbližší nádraží?", "Děkuji za vaši odpověď.", "Přijdu zítra večer."]),
    "Polish": ("windows-1250", ["Gdzie jest najbliższy sklep?", "Dziękuję za odpowiedź.", "Będę późno w środę."]),
    "Turkish": (
        "windows-1254",
        [
            "En yakın durak nerede?",
            "Türkçe öğrenmek istiyorum.",
            "İyi akşamlar, sağ olun.",
            "Bu kitabı çok sevdiğim için arkadaşıma aldım.",
        ],
    ),
    "Turkish phrases": (
        "windows-1254",
        ["İstasyon nerede?", "Düz gidin, sağda.", "Teşekkür ederim", "Bir şey değil", "Bu kaç lira?", "Kırk beş lira"],
    ),
    "Turkish words": ("windows-1254", ["Türkçe öğrenmek için ışık"]),
    "Lithuanian": ("windows-1257", ["Ačiū, labas rytas, šiandien"]),
    "French": ("windows-1252", ["Où est la gare ?", "Merci de votre réponse.", "Ça coûte 5 € à côté."]),
    "German": ("windows-1252", ["Wo ist die nächste Straße?", "Danke für Ihre Grüße.", "Das ist schön."]),
    "Spanish": ("windows-1252", ["¿Dónde está la estación?", "Mañana por la tarde.", "¡Qué día!"]),
    "English": ("windows-1252", ["It’s a café by the river.", "Meals cost under £20.", "A “family” place."]),
    "Russian": ("windows-1251", ["Привет мир"]),
    "Chinese": ("gb18030", ["今天天气怎么样？", "今天天气很好，适合出门。"]),
    "Japanese": ("cp932", ["こんにちは"]),
}
FILLER = "The Mill is a pub by the river."


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows"


def table(sentences):
    return "src\ttgt\n" + "".join(f"{sentence}\tyes\n" for sentence in sentences)


def array_on_one_line(sentences):
    return json.dumps([{"src": sentence, "tgt": "yes"} for sentence in sentences], ensure_ascii=False)


def sources(path, bad=None, **options):
    return [row.fields["src"] for row in read_records(path, ("src", "tgt"), ReadOptions(**options), bad)]


@pytest.mark.parametrize("language", SENTENCES)
def test_a_small_table_is_read_and_the_guess_is_named(path, capsys, language):
    encoding, sentences = SENTENCES[language]
    path.write_bytes(table(sentences).encode(encoding))
    assert sources(path) == sentences
    log = capsys.readouterr().err
    assert f"{path} is read as {encoding}, which gives" in log
    assert "data_encoding" in log


@pytest.mark.parametrize("write", [table, array_on_one_line])
@pytest.mark.parametrize("language", SENTENCES)
def test_a_large_file_may_be_ascii_until_late(path, language, write):
    legacy_encoding, sentences = SENTENCES[language]
    text = write([FILLER] * 40_000 + sentences)
    for encoding in (legacy_encoding, "utf-8", "utf-16-le"):
        path.write_bytes(text.encode(encoding))
        assert "".join(read_lines(path, detect_encoding(path))).endswith(text[-500:]), encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "gb18030"])
def test_a_byte_order_mark_is_no_guess(path, capsys, encoding):
    sentences = SENTENCES["French"][1]
    mark = "\ufeff" if encoding in ("utf-8", "gb18030") else ""  # Python writes the others itself.
    path.write_bytes((mark + table(sentences)).encode(encoding))
    assert sources(path) == sentences
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("ending", ["", " é", " 天"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "BMW makes cars",
        "MZ is Mozambique",
        "ID3,name",
        "+/v8/src/api.cc and +ZeVnLIqe-",
        "~{<:Ky2;S{#,NpJ)l6HK!#~}",
        "\x1b$B$3$s$K$A$O\x1b(B in a terminal \x1b[0m\x07\x08",
        '<meta charset="windows-1251">',
        "# coding: shift_jis\nC:\\temp",
        "CafÃ© is how mojibake looks",
        f"{FILLER}\0{FILLER}",
        pytest.param(f"{FILLER * 4}\0{FILLER * 4}\n" * 50, id="a zero byte in each row"),
    ],
)
def test_valid_utf8_is_never_taken_for_anything_else(path, capsys, text, ending):
    path.write_bytes((text + ending).encode())
    assert detect_encoding(path) == "utf-8"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("encoding", "sentences"), [("cp1252", ["aÇÉ"]), ("gb18030", SENTENCES["French"][1])])
def test_data_encoding_decides_what_chardet_cannot(path, capsys, encoding, sentences):
    path.write_bytes(table(sentences).encode(encoding))
    assert sources(path, encoding=encoding) == sentences
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("start", [b'{"src": "a", "n": "\xc3\xa9"}', codecs.BOM_UTF8 + b'{"src": "a"}'])
def test_a_stray_byte_does_not_garble_a_utf8_file(path, start):
    path.write_bytes(start + b'\n{"src": "\xff"}\n{"src": "b"}')
    with pytest.raises(UserError, match="line 2 has bytes that are not UTF-8.*Retype.*data_encoding"):
        sources(path)
    with pytest.raises(UserError, match="1 bad row:\n.*rows, line 2: the row has a broken character"):
        sources(path, encoding="utf-8")
    assert sources(path, BadRows(), encoding="utf-8") == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "options", "line"),
    [
        (table(["é" * 50] * 3000).encode() + b"caf\xe9\tyes\n", {}, 3002),
        (table(["a", "b"]).encode("utf-16")[:-1], {}, 3),
        (table(["a", "天"]).encode("gb18030") + b"\x81\tyes\n", {"encoding": "gb18030"}, 4),
    ],
    ids=["late in UTF-8", "UTF-16 cut short", "GB18030"],
)
def test_bytes_that_do_not_decode_are_a_bad_row(path, content, options, line):
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"1 bad row:\n.*line {line}: .*broken character.*data_encoding"):
        sources(path, **options)
