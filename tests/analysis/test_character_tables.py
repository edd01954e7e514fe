import numpy as np
import pytest

from streamidx.analysis import character_tables
from streamidx.analysis.characters import CharacterRules
from streamidx.options import Analysis


@pytest.mark.parametrize(
    "options",
    [{}, {"strip_accents": True}, {"char_ngrams": "2-3"}, {"tokenizer": "sklearn", "strip_accents": True}],
    ids=str,
)
@pytest.mark.parametrize("code_points", character_tables._UNIFORM_RANGES, ids=["Han", "Hangul"])
def test_filling_a_range_gives_each_character_its_own_entry(options, code_points):
    rules, entries = CharacterRules.from_options(Analysis(**options)), np.zeros(0x10000, np.int64)
    character_tables._fill_entries(rules, code_points[100], entries)
    filled = np.flatnonzero(entries).tolist()
    # scikit-learn's way to strip accents decomposes Hangul.
    is_decomposed = rules.sklearn and code_points.start == 0xAC00
    assert filled == ([code_points[100]] if is_decomposed else list(code_points))
    for code_point in filled[::37] + filled[-1:]:
        assert entries[code_point] == character_tables._compute_entry(rules, chr(code_point))
