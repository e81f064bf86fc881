"""Full-text search over the log, which gives a question the few hundred entries that are ranked.

FTS5 keeps a deleted entry's words until its segments merge. So the index is one table for each
block of entries, and a removal makes that block's table anew.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from jaxmem.data.dates import dated
from jaxmem.data.episodes import Turn
from jaxmem.data.related import in_meaning, in_spelling
from jaxmem.data.terms import query_terms, terms
from jaxmem.store.database import Database, topic_hash, topics_of
from jaxmem.store.log import Entry, LogRow

WHOLE = 512
"""A memory of so many entries is ranked whole, as an episode is."""
_BLOCK = 4096
_HITS, _FOLLOW_UPS = 48, 8
_AROUND = range(-4, 3)  # a hit's context, and any reply or amendment
_CORRECTIONS = 8  # the newest entries that answer a hit's question
_MOST_TERMS = 32
_LEAST_WEIGHT = 0.2  # of a related word


def _terms_of(entry: Entry) -> str:
    turn = dated(Turn(entry.text, entry.name, entry.time))
    texts = turn.time, turn.speaker, turn.text, *(text for pair in entry.pairs for text in pair)
    return " ".join(dict.fromkeys(terms("\n".join(texts))))


def _blocks(db: Database) -> range:
    largest = db.value("SELECT max(number) FROM entries")
    return range(0 if largest is None else largest // _BLOCK + 1)


def update_index(db: Database) -> None:
    """Brings the index up to the transaction's changes."""
    anew = {number // _BLOCK for number in db.outdated}
    for block in anew:
        db.execute(f"DROP TABLE IF EXISTS search_{block}")
    for block in anew | {number // _BLOCK for number in db.unindexed}:
        db.execute(
            f"CREATE VIRTUAL TABLE IF NOT EXISTS search_{block} USING fts5(terms, content='', "
            "detail=none, columnsize=0, tokenize=\"ascii tokenchars '_'\")"
        )
    for number, entry in db.unindexed.items():
        row = _terms_of(entry), number
        db.execute("UPDATE entries SET terms = ? WHERE number = ?", row)
        if (block := number // _BLOCK) not in anew:
            db.execute(f"INSERT INTO search_{block} (terms, rowid) VALUES (?, ?)", row)
    for block in anew:
        db.execute(
            f"INSERT INTO search_{block} (terms, rowid) "
            "SELECT terms, number FROM entries WHERE number BETWEEN ? AND ?",
            [block * _BLOCK, (block + 1) * _BLOCK - 1],
        )


def _quoted(term: str) -> str:
    return '"' + term.replace('"', '""') + '"'


def _matching(db: Database, blocks: range, query: str) -> np.ndarray:
    each = (f"SELECT rowid AS n FROM search_{n} WHERE search_{n} MATCH ?1" for n in blocks)
    found = db.value(f"SELECT group_concat(n, ' ') FROM ({' UNION ALL '.join(each)})", query)
    return np.fromstring(found or "", int, sep=" ")


def _scores(db: Database, wanted: Sequence[str], *, related: bool) -> np.ndarray:
    """By entry number: the sum of the inverse frequencies of the terms, or of related ones."""
    blocks = _blocks(db)
    scores = np.zeros(len(blocks) * _BLOCK, np.float32)
    for term in wanted[:_MOST_TERMS]:
        spelled = in_spelling(term, [term]) if related else {}
        near = in_meaning(term) | spelled if related else {}
        queries = {_quoted(x): weight for x, weight in near.items() if weight >= _LEAST_WEIGHT}
        if spelled:
            queries[f"{_quoted(term)}*"] = spelled[term]
        best = np.zeros_like(scores)
        for query, weight in (queries | {_quoted(term): 1.0}).items():
            if len(found := _matching(db, blocks, query)):
                best[found] = np.maximum(best[found], weight * np.log1p(len(scores) / len(found)))
        scores += best
    return scores


def _best(scores: np.ndarray, count: int) -> list[int]:
    """Ties go to the later."""
    found = np.flatnonzero(scores)
    return found[np.argsort(scores[found], kind="stable")[::-1][:count]].tolist()


def shortlist(db: Database, question: str) -> list[LogRow]:
    """The best matches, later entries like the very best, their neighbours, and corrections."""
    wanted = list(dict.fromkeys(query_terms(question)))
    if not (hits := _best(_scores(db, wanted, related=True), _HITS)):
        return []
    [first] = db.rows_at(hits[:1])
    alike = _scores(db, list(dict.fromkeys(query_terms(first.entry.text))), related=False)
    alike[: first.number + 1] = 0
    numbers = {hit + step for hit in hits + _best(alike, _FOLLOW_UPS) for step in _AROUND}
    rows = db.rows_at(numbers)
    newest = "SELECT entry FROM lookups WHERE hash = ? ORDER BY entry DESC LIMIT ?"
    topics = topics_of(row.entry for row in rows)
    others = {n for topic in topics for [n] in db.execute(newest, [topic, _CORRECTIONS])} - numbers

    def within_topics(row: LogRow) -> LogRow:
        """Its other pairs may have been corrected by entries that are not here."""
        pairs = tuple(pair for pair in row.entry.pairs if topic_hash(pair[0]) in topics)
        return row._replace(entry=replace(row.entry, pairs=pairs))

    return [within_topics(x) if x.number in others else x for x in db.rows_at(numbers | others)]


def with_all_words(db: Database, text: str) -> list[LogRow]:
    """Every entry with each of the terms in its text, name or pairs. Its time does not count."""
    if not ((wanted := query_terms(text, joined=False)) and (blocks := _blocks(db))):
        return []
    rows = db.rows_at(_matching(db, blocks, " AND ".join(map(_quoted, wanted))).tolist())
    undated = ((row, _terms_of(replace(row.entry, time="")).casefold().split()) for row in rows)
    return [row for row, held in undated if all(term.casefold() in held for term in wanted)]
