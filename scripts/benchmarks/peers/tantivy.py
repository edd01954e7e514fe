"""tantivy, with term frequencies, and with positions only where a suite compares them."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tantivy

from benchmarks.jobs.match import AND_COUNTS, PHRASE_COUNTS, PHRASE_TOP_10, measure_engine
from benchmarks.peers import THREADS, iter_records

# Bytes for each indexing thread. That spares it merges, and keeps two threads within streamidx's default budget.
_HEAP_BYTES = 400_000_000


def _write_documents(index: tantivy.Index, documents, threads: int, heap_bytes: int) -> None:
    writer = index.writer(heap_bytes * threads, threads)
    for document in documents:
        writer.add_document(document)
    writer.commit()
    writer.wait_merging_threads()


def build(source: str, directory: str, store_text: bool = False) -> dict:
    """Positions come with the stored text, as they do in streamidx."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("id", stored=True, tokenizer_name="raw", index_option="basic")
    schema.add_text_field("text", stored=store_text, index_option="position" if store_text else "freq")
    Path(directory).mkdir()
    documents = (tantivy.Document(id=id, text=text) for id, text in iter_records(source))
    _write_documents(tantivy.Index(schema.build(), directory), documents, THREADS, _HEAP_BYTES)
    return {}


def prepare(source: str, directory: str) -> None:
    """One thread with a large heap writes a single segment: the fastest to search, with rows in order."""
    schema = tantivy.SchemaBuilder().add_text_field("text", index_option="freq")
    documents = (tantivy.Document(text=text) for _, text in iter_records(source))
    _write_documents(tantivy.Index(schema.build(), directory), documents, 1, 4_000_000_000)


def prepare_with_ids(source: str, directory: str, positions: bool) -> None:
    """A single segment with streamidx's tokens. Ids are stored and indexed, as streamidx's are."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("id", stored=True, tokenizer_name="raw", index_option="basic")
    schema.add_text_field("text", tokenizer_name="words", index_option="position" if positions else "freq")
    documents = (tantivy.Document(id=id, text=text) for id, text in iter_records(source))
    _write_documents(_register_word_tokenizer(tantivy.Index(schema.build(), directory)), documents, 1, 4_000_000_000)


def open_and_search(directory: str, query: str) -> list[str]:
    """Return the ids of the top 10 in an index from `prepare_with_ids`."""
    index = tantivy.Index.open(directory)
    words, searcher = dict.fromkeys(re.findall(r"\w+", query.lower())), index.searcher()
    terms = [(tantivy.Occur.Should, tantivy.Query.term_query(index.schema, "text", word, "freq")) for word in words]
    hits = searcher.search(tantivy.Query.boolean_query(terms), 10, count=False).hits
    return [searcher.doc(address)["id"][0] for _, address in hits]


def make_searcher(directory: str) -> Callable:
    index = tantivy.Index.open(directory)
    schema, reader, pool = index.schema, index.searcher(), ThreadPoolExecutor(THREADS)
    analyzer = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple()).filter(tantivy.Filter.lowercase()).build()

    def make_disjunction(query: str) -> tantivy.Query:
        terms = (
            tantivy.Query.term_query(schema, "text", word, "freq") for word in dict.fromkeys(analyzer.analyze(query))
        )
        return tantivy.Query.boolean_query([(tantivy.Occur.Should, term) for term in terms])

    def search_serially(queries: list[str], k: int) -> list:
        return [reader.search(make_disjunction(query), k, count=False).hits for query in queries]

    def search(queries: list[str], k: int) -> list:
        if len(queries) == 1:
            return search_serially(queries, k)
        partitions = pool.map(search_serially, [queries[thread::THREADS] for thread in range(THREADS)], [k] * THREADS)
        return [hits for partition in partitions for hits in partition]

    return search


def search_once(directory: str, query: str) -> int:
    return len(make_searcher(directory)([query], 10)[0])


def _register_word_tokenizer(index: tantivy.Index) -> tantivy.Index:
    analyzer = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(r"\w+")).filter(tantivy.Filter.lowercase()).build()
    index.register_tokenizer("words", analyzer)
    return index


def prepare_positions(source: str, directory: str, store_text: bool = False) -> None:
    """Like `prepare`, with positions and with streamidx's tokens."""
    schema = tantivy.SchemaBuilder().add_text_field(
        "text", stored=store_text, tokenizer_name="words", index_option="position"
    )
    documents = (tantivy.Document(text=text) for _, text in iter_records(source))
    _write_documents(_register_word_tokenizer(tantivy.Index(schema.build(), directory)), documents, 1, 4_000_000_000)


def make_phrase(schema: tantivy.Schema, text: str) -> tantivy.Query:
    words = text.split()
    return tantivy.Query.phrase_query(schema, "text", words) if len(words) > 1 else make_conjunction(schema, text)


def make_conjunction(schema: tantivy.Schema, text: str) -> tantivy.Query:
    terms = (tantivy.Query.term_query(schema, "text", word, "basic") for word in dict.fromkeys(text.split()))
    return tantivy.Query.boolean_query([(tantivy.Occur.Must, term) for term in terms])


class TextSearcher:
    """For an index from `prepare_positions` with stored text."""

    def __init__(self, directory: str) -> None:
        self.index = _register_word_tokenizer(tantivy.Index.open(directory))
        self.schema, self.searcher = self.index.schema, self.index.searcher()

    def search(self, text: str, k: int) -> tuple[tantivy.Query, list]:
        terms = (tantivy.Query.term_query(self.schema, "text", word, "freq") for word in text.lower().split())
        query = tantivy.Query.boolean_query([(tantivy.Occur.Should, term) for term in terms])
        return query, self.searcher.search(query, k, count=False).hits

    def find_texts(self, text: str, k: int) -> list[tuple[float, str]]:
        return [(score, self.searcher.doc(address)["text"][0]) for score, address in self.search(text, k)[1]]

    def find_snippets(self, text: str) -> list[str]:
        query, hits = self.search(text, 10)
        generator = tantivy.SnippetGenerator.create(self.searcher, query, self.schema, "text")
        return [generator.snippet_from_doc(self.searcher.doc(address)).fragment() for _, address in hits]


def make_matchers(directory: str) -> dict[str, Callable[[list[str]], int]]:
    """Queries are built from their words, which spares tantivy its parser and its tokenizer."""
    index = tantivy.Index.open(directory)
    schema, searcher = index.schema, index.searcher()

    def count_documents(query: tantivy.Query) -> int:
        return searcher.search(query, 1, count=True).count

    def parallelize(answer: Callable[[str], int]) -> Callable[[list[str]], int]:
        def answer_batch(texts: list[str]) -> int:
            with ThreadPoolExecutor(THREADS) as pool:
                return sum(pool.map(lambda thread: sum(map(answer, texts[thread::THREADS])), range(THREADS)))

        return answer_batch

    return {
        PHRASE_TOP_10: parallelize(lambda text: len(searcher.search(make_phrase(schema, text), 10, count=False).hits)),
        PHRASE_COUNTS: parallelize(lambda text: count_documents(make_phrase(schema, text))),
        AND_COUNTS: parallelize(lambda text: count_documents(make_conjunction(schema, text))),
    }


def measure_matching(directory: str, queries_file: str, query_count: int) -> list[dict]:
    return measure_engine("peers.tantivy", directory, queries_file, query_count)
