"""The manual says what the code does."""

import re
import runpy

import pytest

from tests.doc_examples import PAGES, ROOT, pages_with_examples, run_examples


@pytest.mark.parametrize("page", pages_with_examples(needing_torch=False), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_the_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs/reference.py"))["render"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == generated, "run make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
