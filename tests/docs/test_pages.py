import re
import runpy

import pytest

import paddle_trainers
from tests.docs.pages import PAGES, blocks, name_of, prose
from tests.runs import ROOT


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_named_files_exist(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
    for name in re.findall(r"\b(?:benchmarks|llm|tests)/[\w/]+\.(?:py|sh|json)\b", page.read_text()):
        assert (ROOT / name).exists(), name


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_example_escapes_the_tests_without_a_reason(page):
    for block in blocks(page):
        assert block.language in ("sh", "python", "json", "yaml", "csv", "diff", "text"), block.text
        assert re.fullmatch(r"|not run: .+|file: \S+", block.mark), block.mark


def test_the_readme_names_every_page():
    assert [name for name in map(name_of, PAGES[1:]) if f"({name})" not in PAGES[0].read_text()] == []


def test_the_pages_that_the_code_names_exist():
    for source in [*(ROOT / "paddle_trainers").rglob("*.py"), *(ROOT / "callbacks").glob("*.py"), ROOT / "Makefile"]:
        for name in re.findall(r"docs/[\w/-]+\.md", source.read_text()):
            assert (ROOT / name).exists(), f"{source} names {name}"


def test_the_reference_is_up_to_date():
    reference = runpy.run_path(str(ROOT / "docs/update_reference.py"))
    for page in reference["PAGES"]:
        text = page.read_text(encoding="utf-8")
        assert reference["updated"](text) == text, "Run python docs/update_reference.py"


def test_the_reference_has_every_public_name():
    from paddle_trainers import callbacks, metrics

    titles = re.findall(r"^### `(\w+)`", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)
    assert sorted(titles) == sorted({*paddle_trainers.__all__, *callbacks.__all__, *metrics.__all__})
