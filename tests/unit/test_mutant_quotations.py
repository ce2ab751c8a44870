"""`make chaos-mutants` is too slow for CI, so this notices when the source moves from under a mutant."""

import pytest

from tests.faults.test_chaos_mutants import MUTANTS
from tests.support.paths import ROOT


@pytest.mark.parametrize("without", MUTANTS)
def test_each_line_that_a_mutant_replaces_is_in_the_source_once(without):
    file, cuts, *_ = MUTANTS[without]
    source = (ROOT / file).read_text()
    assert [old for old in cuts if source.count(old) != 1] == []
