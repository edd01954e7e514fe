import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamidx
from streamidx.analysis import Analyzer
from streamidx.display import measure_width, to_single_line
from streamidx.kernels.strings import strings_from_bytes
from streamidx.options import Analysis
from streamidx.search.explain import Contributions
from streamidx.search.highlighter import MAX_HIGHLIGHTED_TERMS, highlight_texts
from streamidx.search.match_compiler import Phrase
from tests.analysis import reference

ANALYZER = Analyzer(Analysis())


def highlight(texts, terms, phrases=(), width=60, analyzer=ANALYZER):
    """Earlier terms have higher priorities."""
    indices = np.tile(np.arange(len(terms)), (len(texts), 1))
    priorities = Contributions(indices, len(terms) - indices.astype(float))
    texts, terms = (strings_from_bytes([string.encode() for string in strings]) for strings in (texts, terms))
    return highlight_texts(analyzer, texts, terms, priorities, phrases, width)


def mark_ranges(text, ranges):
    for start, stop in reversed(ranges):
        text = f"{text[:start]}[{text[start:stop]}]{text[stop:]}"
    return text


def remove_marks(text):
    return text.replace("[", "").replace("]", "")


def cut_reference_snippet(text, anchor, width):
    def truncate(line, max_width):
        if measure_width(line) <= max_width:
            return line
        prefixes = [
            line[:n] for n in range(len(line)) if measure_width(line[:n]) < max_width and line[n - 1 : n] != " "
        ]
        words = [prefix for prefix in prefixes if line[len(prefix)] == " "]
        is_word_cut = words and 2 * measure_width(words[-1]) > measure_width(prefixes[-1])
        return (words if is_word_cut else prefixes)[-1] + "…"

    before, after = to_single_line(text[:anchor]).lstrip(), to_single_line(text[anchor:]).strip()
    lead = truncate(before[::-1], max(width // 3, width - measure_width(after)))[::-1]
    return lead + truncate(after, width - measure_width(lead))


@pytest.mark.parametrize(
    ("options", "query", "marked"),
    [
        ({}, "dog", "😀 [Dog], hotdog, [DOG]"),
        ({}, "café fine", "[Cafe\u0301] [ﬁ\xadne]™"),
        ({}, "鲸鱼", "蓝色[鲸鱼]和[鲸]"),
        ({}, "鲸鱼", "蓝色[鲸鱼]" * 3000),
        ({}, "ที่ดี", "คน[ที่ดี]มาก"),
        ({}, "", "nothing"),
        ({}, "dog", ""),
        ({}, "dog", "ﷺ" * 9000 + " [dog]"),
        ({}, "dog", "x" * 50_000 + " [dog] dogma" * 20_000),
        ({"stem": "en", "stop_words": "en"}, "the run", "The [running] dog [runs]"),
        ({"stem": "en"}, "run", " ".join(f"w{i}s [runs]" for i in range(20_000))),
        ({"tokenizer": "sklearn", "strip_accents": True}, "cafe", "İ [cafe\u0301] a [CAFÉ]"),
        ({"ngrams": "2", "stop_words": "en"}, "red fox", "fox, red hen, [red] the [fox] red"),
        ({"ngrams": "2-3"}, "a red fox", "fox [a] [red] hen, [red] [fox] " * 5000),
        ({"char_ngrams": "3"}, "col", "a [colour] or [école] hue " * 2000),
        ({"max_doc_tokens": 2}, "dog", "a [dog] dog"),
        ({"token_pattern": r"#(\w+)"}, "#café", "ß ﬁ #[Cafe\u0301] café"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_words_that_gave_the_terms_are_found(options, query, marked):
    analyzer, expected = Analyzer(Analysis(**options)), [marked, "", marked]
    texts = list(map(remove_marks, expected))
    for _ in range(2):  # The second call reuses the first one's tables.
        range_lists = highlight(texts, analyzer.analyze(query), analyzer=analyzer).text_ranges.to_lists()
        assert range_lists == [list_marked_ranges(text) for text in expected]


def list_marked_ranges(marked):
    offsets = [offset for offset, character in enumerate(marked) if character in "[]"]
    bounds = [offset - i for i, offset in enumerate(offsets)]
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def test_a_run_of_characters_that_fold_to_several_tokens_is_analyzed():
    first, second, third, last = ANALYZER.analyze("ﷺ")
    assert ANALYZER.analyze("ﷺ" * 9000) == [first, *[second, third, last + first] * 8999, second, third, last]


@given(reference.texts)
def test_each_term_comes_from_its_ranges(text):
    for term in set(ANALYZER.analyze(text)):
        (ranges,) = highlight([text], [term]).text_ranges.to_lists()
        assert ranges
        assert all(term in ANALYZER.analyze(text[start:stop]) for start, stop in ranges)


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        (Phrase(("page", "fault"), slop=5), ["[page a fault] page", "fault [Page-fault]"]),
        (Phrase(("page", None, "fault")), ["[page a fault] page", "fault Page-fault"]),
        (Phrase(("fa",), is_prefix=True), ["page a [fault] page", "[fault] Page-[fault]"]),
        (Phrase(("蓝", "色", "鲸")), ["蓝色", "鲸 [蓝色鲸]鱼"]),
        (Phrase(("a",)), ["page [a] fault", ""]),
    ],
)
def test_a_phrase_stays_within_one_text(phrase, expected):
    texts = list(map(remove_marks, expected))
    assert list(map(mark_ranges, texts, highlight(texts, [], [phrase]).text_ranges.to_lists())) == expected


@given(
    st.lists(
        st.sampled_from(["a", "word", "x" * 30, " ", " ", "\n\t\xa0", "蓝色", "é", "\x1b", "\u202e", "😀"]), max_size=60
    ),
    st.integers(0, 60),
    st.integers(20, 70),
)
def test_snippets_agree_with_the_reference(parts, match_index, width):
    before, after = "".join(parts[:match_index]), "".join(parts[match_index:])
    texts = [f"{before} Dog {after}", before + after]
    snippets, snippet_ranges, _ = highlight(texts, ["dog"], width=width)
    assert snippets == [
        cut_reference_snippet(texts[0], len(before) + 1, width),
        cut_reference_snippet(texts[1], 0, width),
    ]
    assert max(map(measure_width, snippets)) <= width
    assert mark_ranges(snippets[0], snippet_ranges.to_lists()[0]) == snippets[0].replace("Dog", "[Dog]")


def test_a_snippet_clips_ranges_and_characters_without_width():
    text = f"page {'filler ' * 20}fault"
    (snippet,), ranges, _ = highlight([text], [], [Phrase(("page", "fault"), slop=20)], width=20)
    assert mark_ranges(snippet, ranges.to_lists()[0]) == "[page filler filler]…"
    (snippet,) = highlight(["\U000e0001" * 9000 + " dog " + "\U000e0001" * 9000], ["dog"]).snippets
    assert " dog" in snippet and len(snippet) < 500


@pytest.mark.parametrize(
    ("options", "decoy", "match"),
    [
        ({}, "concatenate category", "Cat"),
        ({"stem": "en"}, "happen", "Happy"),
        ({"strip_accents": True}, "cafeteria", "Café"),
        ({"ngrams": (2, 2)}, "red foxtrot", "red, fox"),
        ({}, "İstanbul", "otter"),
        ({}, "鲸", "鲸鱼"),
    ],
)
def test_a_snippet_shows_the_term_with_the_highest_priority(options, decoy, match):
    analyzer, text = Analyzer(Analysis(**options)), f"{decoy} {'filler ' * 90}{match}{' ' * 300}end {'filler ' * 90}"
    terms = [max(analyzer.analyze(match), key=len), "filler"]
    assert f"filler {match} end" in highlight([text], terms, analyzer=analyzer).snippets[0]


@pytest.mark.parametrize("scoring", ["cosine", "bm25"])
def test_hits_highlight_the_first_explained_terms(tmp_path, shrink, scoring):
    shrink()
    rng, words = random.Random(0), [f"w{i}" for i in range(40)]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 90))) for _ in range(20)]
    index = streamidx.build(streamidx.texts(texts), tmp_path / "index")
    for query in " ".join(words), "w1 w2 unknown":
        for hit in index.search(query, 20, scoring):
            expected = list(index.explain(query, hit.id, scoring))[:MAX_HIGHLIGHTED_TERMS]
            assert {hit.text[start:stop] for start, stop in hit.highlights} == set(expected)
            assert expected[0] in hit.snippet.replace("…", " ").split()
