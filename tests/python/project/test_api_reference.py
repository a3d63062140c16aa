"""docs/api.md is current, and its examples run."""

import doctest
import os
from unittest import mock

import api_reference
import pytest
import torch

import tarry

ENTRIES = dict(api_reference.public_names())


def test_the_page_is_what_the_docstrings_give():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run `make docs`"


@pytest.mark.parametrize("name", ENTRIES)
def test_each_argument_is_described_and_the_example_runs(name, tmp_path, monkeypatch):
    _, arguments, example = api_reference.parts_of(ENTRIES[name])
    assert [*arguments] == [each.name for each in api_reference.parameters_of(ENTRIES[name])]
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(
        example, {"torch": torch, "tarry": tarry}, name, "", 0
    )
    with mock.patch.dict(os.environ):
        outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert outcome.attempted > 0 and outcome.failed == 0
