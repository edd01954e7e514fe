"""Analyzes the leaves of parsed expressions in one batch, and compiles the trees into the matcher's instructions."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamidx.analysis import GAP, Analyzer
from streamidx.analysis.characters import CharacterRules
from streamidx.concurrency import cached_property
from streamidx.errors import OptionError
from streamidx.kernels.sparse import Sparse, compute_offsets, concatenate_ranges
from streamidx.kernels.types import I64
from streamidx.reader.index_reader import IndexReader
from streamidx.search import match_parser as syntax
from streamidx.search.leaf_table import EMPTY_LEAF_COST, EXPANDED_KINDS, Expansion, build_leaf_table, sum_leaf_counts
from streamidx.search.match_parser import AND, ANY_COLUMN, NOT, Branch, Leaf, MatchParser, Node
from streamidx.search.matcher import PUSH, SUBTRACT, Programs
from streamidx.search.queries import QueryBatch, make_query_batch
from streamidx.search.scorer import Scorer
from streamidx.storage.manifest import JOINED_COLUMN_SEPARATOR
from streamidx.vocabulary.reader import TermInfo


class Phrase(NamedTuple):
    """Terms in order, for highlighting. A single term is a phrase of one."""

    terms: tuple[str | None, ...]  # None where a stop word leaves a gap, which any token fills
    slop: int = 0
    column: str | None = None
    is_prefix: bool = False  # its one term stands for every term that starts with it


class MatchCompiler:
    """Thread-safe."""

    def __init__(self, reader: IndexReader, analyzer: Analyzer) -> None:
        self.reader = reader
        # A phrase that was cut short would match too much.
        options = dataclasses.replace(analyzer.options, max_doc_tokens=None)
        self.analyzer = analyzer if options == analyzer.options else Analyzer(options)
        names = [name for store in reader.manifest.stores for name in store.text_columns]
        names += reader.manifest.reading.get("text_column", ())
        span_names = [name for shard in reader.shards if shard.positions for name in shard.positions.column_names]
        # `upgrade` names the joined text of format 1 after all its columns, whose boundaries are unknown.
        joined_names = [name for name in span_names if JOINED_COLUMN_SEPARATOR in name and name not in names]
        self.joined_columns = {part for name in joined_names for part in name.split(JOINED_COLUMN_SEPARATOR)}
        self.columns = tuple(filter(None, dict.fromkeys([*names, *span_names, *sorted(self.joined_columns)])))

    def create_parser(self) -> MatchParser:
        return MatchParser(self.columns)

    def compile_expressions(self, expressions: Sequence[str], release_pages: bool = False) -> "MatchBatch":
        parser = self.create_parser()
        trees = list(map(parser.parse, expressions))
        leaves = AnalyzedLeaves(self, parser.leaves, release_pages)
        return MatchBatch(leaves, list(map(leaves.prune_expression, trees, expressions)))

    def find_ignored_negations(self, expression: str) -> list[str]:
        """Return the negated words that have no terms, and so exclude nothing."""
        parser = self.create_parser()
        negated = _iter_positive_leaves(parser.parse(expression), is_positive=False)
        empty_leaves = AnalyzedLeaves(self, parser.leaves).empty_leaves
        return [parser.leaves[leaf].text for leaf in negated if leaf in empty_leaves]

    def expand_leaf(self, leaf: Leaf) -> Expansion:
        if leaf.kind == syntax.PREFIX:
            term = self._normalize_word(leaf.text, self._prefix_analyzer)
            ids = self.reader.vocabulary.find_prefix(term)
            return Expansion(term, np.array([ids.start]), np.array([ids.stop]))
        term = self._normalize_word(leaf.text, self._fuzzy_analyzer)
        term_ids = self.reader.vocabulary.find_similar(term, leaf.distance)
        return Expansion(term, term_ids, term_ids + 1)

    def _normalize_word(self, word: str, analyzer: Analyzer) -> str:
        # A part of a word need not be a token: scikit-learn's have two characters or more.
        terms = analyzer.analyze(word) or [CharacterRules.from_options(analyzer.options).fold(word)]
        if len(terms) != 1 or not terms[0]:
            raise OptionError(
                f"--match: * and ~ apply to one token, but {word!r:.60} gives {terms!r:.60}. "
                "Leave the operator out to match them as a phrase."
            )
        return terms[0]

    @cached_property
    def _fuzzy_analyzer(self) -> Analyzer:
        if not self.analyzer.options.supports_positions:
            raise OptionError("--match: * and ~ need single words as terms, and this index has only n-grams.")
        return Analyzer(dataclasses.replace(self.analyzer.options, stop_words=None, ngrams=(1, 1)))

    @cached_property
    def _prefix_analyzer(self) -> Analyzer:
        """The stem of a prefix is not a prefix of the stems."""
        return Analyzer(dataclasses.replace(self._fuzzy_analyzer.options, stem=None, lemmatize=None))


class AnalyzedLeaves:
    """The terms of a parser's leaves. `table` is what the matcher reads."""

    def __init__(self, compiler: MatchCompiler, leaves: Sequence[Leaf], release_pages: bool = False) -> None:
        self.leaves, self._reader, self._columns = leaves, compiler.reader, compiler.columns
        kinds, texts, columns, distances = zip(*leaves, strict=True) if leaves else ((), (), (), ())
        for name in compiler.joined_columns:
            if self._columns.index(name) in columns:
                raise OptionError(
                    f"--match cannot be limited to the column {name!r}: format 1 stored the text columns joined. "
                    "Leave out the column's name, or build the index again."
                )
        if len(self._columns) == 1:
            columns = (ANY_COLUMN,) * len(leaves)
        self._expansions = {
            i: compiler.expand_leaf(leaves[i]) for i, kind in enumerate(kinds) if kind in EXPANDED_KINDS
        }
        if self._expansions:
            texts = tuple("" if leaf.kind in EXPANDED_KINDS else leaf.text for leaf in leaves)
        has_tokens, vocabulary = self._reader.analysis.supports_positions, self._reader.vocabulary
        self._counts = compiler.analyzer.count_strings(texts, with_tokens=has_tokens)
        self._terms = (vocabulary.scan_find if release_pages else vocabulary.find)(self._counts.terms)
        self.table, self.costs, self.needs_positions = build_leaf_table(
            kinds, columns, distances, self._counts, self._read_unpruned_terms(), self._expansions
        )
        self.empty_leaves = {index for index, cost in enumerate(self.costs) if cost == EMPTY_LEAF_COST}

    def _read_unpruned_terms(self) -> TermInfo:
        """A pruned term matches, so its cost is its true df."""
        term_ids, matrix_columns, df = self._terms
        if self._reader.vocabulary.ref.columns is None:
            return self._terms
        is_pruned, df = (term_ids >= 0) & (matrix_columns < 0), df.copy()
        df[is_pruned] = self._reader.vocabulary.read_unpruned_df(term_ids[is_pruned])
        return TermInfo(term_ids, matrix_columns, df)

    def prune_expression(self, tree: Node, expression: str) -> Node:
        """Drop the leaves that have no terms, such as stop words. It is an error if none is left."""
        pruned = self._prune_tree(tree) if self.empty_leaves else tree
        if pruned is None or not expression or expression.isspace():
            raise OptionError(
                f"--match {expression!r:.60} has no terms: it is empty, or has only stop words and punctuation, "
                "of which the index has no record."
            )
        return pruned

    def _prune_tree(self, tree: Node) -> Node | None:
        if isinstance(tree, int):
            return None if tree in self.empty_leaves else tree
        children = [child for child in map(self._prune_tree, tree.children) if child is not None]
        return Branch(tree.operator, children) if children else None

    def require_positions(self) -> None:
        if self.needs_positions:
            self._reader.require_positions("A phrase, a word of several tokens or a column scope in --match")

    def list_phrases(self, index: int) -> list[Phrase]:
        leaf, counts = self.leaves[index], self._counts
        column = None if leaf.column == ANY_COLUMN else self._columns[leaf.column]
        if leaf.kind == syntax.PREFIX:
            return [Phrase((self._expansions[index].term,), 0, column, is_prefix=True)]
        if leaf.kind == syntax.FUZZY:
            similar_terms = self._reader.vocabulary.read_terms(self._expansions[index].starts).to_pylist()
            return [Phrase((term,), 0, column) for term in similar_terms]
        terms = self._term_strings
        if leaf.kind > syntax.PHRASE or counts.tokens is None or counts.token_offsets is None:
            entries = counts.entry_terms[counts.row_starts[index] : counts.row_starts[index + 1]]
            return [Phrase((terms[term],), 0, column) for term in entries]
        tokens = counts.tokens[counts.token_offsets[index] : counts.token_offsets[index + 1]]
        first, last = np.flatnonzero(tokens != GAP)[[0, -1]]
        return [Phrase(tuple(None if t == GAP else terms[t] for t in tokens[first : last + 1]), leaf.distance, column)]

    @cached_property
    def _term_strings(self) -> list[str]:
        return self._counts.terms.to_list()

    def make_queries(self, scorer: Scorer, leaf_lists: Sequence[Sequence[int]]) -> QueryBatch:
        """Return a ranked query for each list of leaves, with all their terms. An expanded term counts once."""
        leaves = [leaf for leaf_list in leaf_lists for leaf in leaf_list]
        rows, term_ids, df = self._counts.rows, self._terms.term_ids, self._terms.df
        if expanded := sorted(self._expansions.keys() & leaves):
            rows, term_ids, df = self._count_expanded_terms(expanded)
        offsets = np.array([0, *itertools.accumulate(map(len, leaf_lists))])
        return make_query_batch(
            scorer, sum_leaf_counts(rows, offsets, np.array(leaves, np.int64), len(df)), term_ids, df
        )

    def _count_expanded_terms(self, expanded: list[int]) -> tuple[Sparse, I64, I64]:
        """Return the leaves' counts, with the empty rows of `expanded` filled in, and the terms' ids and df."""
        offsets, terms, counts = self._counts.rows
        expanded_ids = [concatenate_ranges(*self._expansions[leaf][1:]) for leaf in expanded]
        sizes = np.diff(offsets)
        sizes[expanded] = list(map(len, expanded_ids))
        insertions = offsets[expanded].repeat(sizes[expanded])
        entry_ids = np.insert(self._terms.term_ids[terms], insertions, np.concatenate(expanded_ids))
        term_ids, indices = np.unique(entry_ids, return_inverse=True)
        df = np.zeros_like(term_ids)
        df[term_ids >= 0] = self._reader.vocabulary.read_df(term_ids[term_ids >= 0])
        return Sparse(compute_offsets(sizes), indices.astype(np.uint32), np.insert(counts, insertions, 1)), term_ids, df


class MatchBatch:
    """Analyzed expressions: a tree for each, over shared leaves."""

    def __init__(self, leaves: AnalyzedLeaves, trees: list[Node], filters: Sequence[Node] = ()) -> None:
        """A row must also match each of `filters`, which neither rank nor highlight."""
        leaves.require_positions()
        self.leaves, self.trees = leaves, trees
        instructions: list[int] = []
        offsets = [0]
        for tree in trees:
            _emit_instructions(Branch(AND, [tree, *filters]) if filters else tree, leaves.costs, instructions)
            offsets.append(len(instructions))
        self.programs = Programs(np.array(offsets), np.array(instructions, np.int64), leaves.table)

    def make_queries(self, scorer: Scorer) -> QueryBatch:
        """Return each expression's positive terms as a ranked query."""
        return self.leaves.make_queries(scorer, [list(_iter_positive_leaves(tree)) for tree in self.trees])

    def list_positive_phrases(self) -> list[Phrase]:
        """Return the terms and phrases that are not negated."""
        indices = dict.fromkeys(index for tree in self.trees for index in _iter_positive_leaves(tree))
        return [phrase for index in indices for phrase in self.leaves.list_phrases(index)]


def _emit_instructions(tree: Node, costs: list[int], out: list[int]) -> None:
    """Append the instructions that narrow the top bitset to the rows that match `tree`."""
    if isinstance(tree, int):
        out.append(tree)
    elif tree.operator == AND:
        leaves = [child for child in tree.children if isinstance(child, int)]
        out += sorted(leaves, key=costs.__getitem__)
        for child in tree.children if len(leaves) < len(tree.children) else ():
            if not isinstance(child, int):
                _emit_instructions(child, costs, out)
    else:
        # By De Morgan's law, a OR b is NOT (NOT a AND NOT b): each alternative tests only the rows not yet matched.
        children = tree.children if tree.operator == NOT else [Branch(NOT, [child]) for child in tree.children]
        out.append(PUSH)
        _emit_instructions(Branch(AND, list(children)), costs, out)
        out.append(SUBTRACT)


def _iter_positive_leaves(tree: Node, is_positive: bool = True) -> Iterator[int]:
    if not isinstance(tree, int):
        for child in tree.children:
            yield from _iter_positive_leaves(child, is_positive != (tree.operator == NOT))
    elif is_positive:
        yield tree
