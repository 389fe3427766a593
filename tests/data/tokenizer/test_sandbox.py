"""A template always ends, and soon."""

import multiprocessing
import time

import pytest

from paddle_trainers.data.tokenizer import sandbox
from paddle_trainers.data.tokenizer.environment import JinjaTemplate
from paddle_trainers.errors import UserError
from tests.data.support import TEMPLATE, byte_tokenizer, marked, prepared, turns, write_rows

DOUBLING = "{% set n = namespace(v=START) %}{% for _ in range(200) %}{% set n.v = STEP %}{% endfor %}"
NESTED_LISTS = DOUBLING.replace("START", "[]").replace("STEP", "[n.v, n.v]")
ENDLESS = {
    "nested ranges": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "loops over text": "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}",
    "a long range": "{% for a in range(10 ** 12) %}{% endfor %}",
    "endless recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "branching recursion": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}",
    "a power": "{{ 9 ** (9 ** 12) }}",
    "a huge string": "{{ 'a' * 10 ** 11 }}",
    "a huge width": "{{ 'a'.ljust(10 ** 11) }}",
    "a doubled string": DOUBLING.replace("START", "'a'").replace("STEP", "n.v ~ n.v"),
    "nested lists, written": NESTED_LISTS + "{{ n.v }}",
    "nested lists, compared": NESTED_LISTS + "{% set first = n.v %}" + NESTED_LISTS + "{{ first == n.v }}",
    "much text": "{{ 'a' * 2000000 }}",
}


@pytest.fixture
def quick_limit(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)


@pytest.mark.parametrize("form", ENDLESS)
def test_a_template_without_end_is_refused_under_a_stated_limit(form, tmp_path, quick_limit):
    path = write_rows(tmp_path / "a.json", [{"src": "a", "tgt": "b"}])
    with pytest.raises(UserError, match=r"beyond the limit of \d"):
        prepared(path, chat_template=ENDLESS[form] + TEMPLATE)


def test_one_row_that_sets_it_off_stops_the_run_and_the_next_template_works(tmp_path, quick_limit):
    path = write_rows(tmp_path / "a.json", [{"src": "a", "tgt": "b"}, *[{"src": "now", "tgt": "b"}] * 500])
    template = "{% if messages[0].content == 'now' %}" + ENDLESS["nested ranges"] + "{% endif %}" + TEMPLATE
    started = time.monotonic()
    with pytest.raises(UserError, match=r"line 2: .* limit of 0.2 seconds"):
        prepared(path, chat_template=template, skip_bad_rows=True)
    assert time.monotonic() - started < 20
    assert len(prepared(path, chat_template=TEMPLATE)["train"]) == 501


def test_the_longest_rows_are_within_the_limits(tmp_path):
    longest = {"messages": turns(*["天" * 3999] * 1000)}
    assert sandbox.run(JinjaTemplate(TEMPLATE).render, longest).count("天") == 3_999_000
    tokenizer = byte_tokenizer(TEMPLATE)
    path = write_rows(tmp_path / "a.json", [{"messages": turns(*"ab" * 100)}])
    assert marked(prepared(path, tokenizer, max_length=9000)["train"], 0, tokenizer).count("[b<|close|>]") == 100


def render_many(word):
    template = JinjaTemplate("{{ word }}")
    return {sandbox.run(template.render, {"word": word}) for _ in range(200)}


def render_or_fail(word):
    assert render_many(word) == {word}


def test_forked_workers_get_their_own_answers():
    assert render_many("parent") == {"parent"}
    workers = [multiprocessing.get_context("fork").Process(target=render_or_fail, args=(word,)) for word in "ab"]
    for worker in workers:
        worker.start()
    assert render_many("parent") == {"parent"}
    for worker in workers:
        worker.join(30)
    assert [worker.exitcode for worker in workers] == [0, 0]
