"""The command needs no torch, so it has its own copy of a few things in the compiled module."""

import random
import re
import sys

import pytest
from jobs import ROOT

from checked_nccl._reports import wording
from checked_nccl._torch.base import native
from checked_nccl.testing.expectation import KINDS

pytestmark = pytest.mark.full_only


@pytest.fixture(scope="module")
def compiled():
    native.load()
    return sys.modules["checked_nccl._C"]


def test_both_know_the_same_kinds_of_finding():
    table = (ROOT / "src/core/report/report.cpp").read_text()
    assert sorted(re.findall(r'Kind::\w+,\s*\.name = "(\w+)"', table)) == sorted([*KINDS, "stall"])


def test_both_spell_ranks_alike(compiled):
    draw = random.Random(0)
    for count in range(40):
        ranks = draw.sample(range(40), count)
        assert wording.rank_list(ranks) == compiled.rank_list(ranks)


def test_both_escape_the_same_characters(compiled):
    """Each has its own spelling of an escape. Surrogates are not UTF-8, and never reach C++."""
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code <= 0xDFFF]
    by_cpp = {each for each in characters if compiled.printable(each) != each}
    by_python = {each for each in characters if wording.printable(each) != each}
    assert "\x1b" in by_cpp
    assert by_python == by_cpp | {"\ufffe", "\uffff"}  # Only Python writes XML, which bans these.
    escaped = compiled.printable("".join(by_cpp))
    assert wording.printable(escaped) == escaped
