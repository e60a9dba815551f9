"""The manual's examples that need PyTorch."""

import pytest

from tests.doc_examples import pages_with_examples, run_examples


@pytest.mark.parametrize("page", pages_with_examples(needing_torch=True), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)
