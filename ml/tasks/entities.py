"""Group the words of a text into entities, by the tag that a model gives to each word."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.answers import AnswerSetup, as_lists, class_name
from ndspark.spark_ext.versions import to_arrow_type

WHOLE_TEXT = "whole text"  # Among a model's outputs, this key holds each row's `ScoredText`.
OUTSIDE = "O"  # This tag says that a word is part of no entity.
_ANY_TYPE = "entity"  # This is the type that the bare tags B and I mark.

ENTITIES_TYPE = T.ArrayType(
    T.StructType()
    .add("text", T.StringType())
    .add("type", T.StringType())
    .add("start", T.IntegerType())
    .add("end", T.IntegerType())
    .add("confidence", T.DoubleType())
)
_ENTITY = to_arrow_type(ENTITIES_TYPE.elementType)

# A tag's prefix says that a word Begins an entity, is Inside or in the Middle of one, is its End or
# Last word, or is a Single or Unit word that makes one alone.
_OPENING = ("B", "S", "U")
_CLOSING = ("E", "L", "S", "U")
_PREFIXES = ("I", "M", *_OPENING, *_CLOSING)


class ScoredText(NamedTuple):
    """A model's output for each of a text's own tokens, however long the text is."""

    text: str
    scores: np.ndarray  # (tokens, classes)
    offsets: np.ndarray  # (tokens, 2): the start and the end of each token in `text`
    words: np.ndarray  # (tokens,): the number of each token's word
    word_count: int | None = None  # It is set if the text was given as a list of words.


class Tag(NamedTuple):
    """A class such as B-PER, taken apart. One such as NOUN has no prefix."""

    prefix: str
    type: str


def read_tags(names: Sequence[str]) -> list[Tag]:
    """Take a model's classes apart.

    A bare letter such as B is a prefix only among tags, since it may also be a part of speech.
    """
    are_all_tags = all(map(is_tag, names))
    tags = []
    for name in names:
        has_prefix = name != OUTSIDE and is_tag(name) and (are_all_tags or len(name) > 2)
        tags.append(Tag(name[0], name[2:] or _ANY_TYPE) if has_prefix else Tag("", name))
    return tags


def is_tag(name: str) -> bool:
    """Say whether a class is O, or has a prefix that places a word in an entity."""
    return name == OUTSIDE or (name[:1] in _PREFIXES and name[1:2] in ("", "-", "_"))


def find_entities(
    tags: Sequence[Tag], classes: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each entity's first word, and that after its last.

    The words of all rows are listed end to end. `classes` has the index of each word's tag, and
    `rows` the number of its row. A word continues an entity of its own type, unless its prefix
    starts a new one or the previous word's prefix ended it. That reads IOB1, IOB2, IOBES and BILOU,
    and joins neighbours that have the same tag with no prefix.
    """
    if not len(classes):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    type_numbers = {tag.type: number for number, tag in enumerate(tags)}
    types = np.array([type_numbers[tag.type] for tag in tags])[classes]
    opens = np.array([tag.prefix in _OPENING for tag in tags])[classes]
    closes = np.array([tag.prefix in _CLOSING for tag in tags])[classes]
    is_entity = np.array([tag.type != OUTSIDE for tag in tags])[classes]
    breaks = opens[1:] | closes[:-1] | (types[1:] != types[:-1]) | (rows[1:] != rows[:-1])
    bounds = np.flatnonzero(np.concatenate([[True], breaks, [True]]))
    kept = is_entity[bounds[:-1]]
    return bounds[:-1][kept], bounds[1:][kept]


def entities_of(texts: Sequence[ScoredText | None], setup: AnswerSetup) -> pa.Array:
    """Return each text's list of entities, or a null for a row with no text or with a NaN.

    A word has the class of its first token, and an entity's confidence is the mean of its words'
    probabilities. That is `aggregation_strategy="first"` in transformers.
    """
    present = {row: text for row, text in enumerate(texts) if text is not None}
    if not present:
        return pa.nulls(len(texts), pa.list_(_ENTITY))
    scores = np.concatenate([text.scores for text in present.values()])
    offsets = np.concatenate([text.offsets for text in present.values()])
    words = np.concatenate([text.words for text in present.values()])
    rows = np.repeat(list(present), [len(text.words) for text in present.values()])

    first_tokens = np.flatnonzero(np.diff(words, prepend=-1) | np.diff(rows, prepend=-1))
    last_tokens = np.append(first_tokens[1:], len(words)) - 1
    word_rows = rows[first_tokens]
    tags, classes, shares = _classify(scores[first_tokens], setup)
    unknown = np.array([text is None for text in texts])
    unknown[word_rows[np.isnan(shares)]] = True
    firsts, stops = find_entities(tags, classes, word_rows)
    is_known = ~unknown[word_rows[firsts]]
    firsts, stops = firsts[is_known], stops[is_known]

    # With a value to spare at the end, every second sum of `reduceat` is that of one entity.
    sums = np.add.reduceat(np.append(shares, 0), np.stack([firsts, stops], 1).ravel())[::2]
    starts = offsets[first_tokens[firsts], 0]
    ends = offsets[last_tokens[stops - 1], 1]
    places = zip(word_rows[firsts].tolist(), starts.tolist(), ends.tolist(), strict=True)
    fields = [
        pa.array([present[row].text[start:end] for row, start, end in places], pa.string()),
        pa.array([tag.type for tag in tags], pa.string()).take(classes[firsts]),
        pa.array(starts, pa.int32()),
        pa.array(ends, pa.int32()),
        pa.array(sums / (stops - firsts), mask=np.full(len(sums), setup.is_decided)),
    ]
    entities = pa.StructArray.from_arrays(fields, fields=list(_ENTITY))
    return as_lists(entities, np.bincount(word_rows[firsts], minlength=len(texts)), unknown)


def _classify(scores: np.ndarray, setup: AnswerSetup) -> tuple[list[Tag], np.ndarray, np.ndarray]:
    """Return the tags, and for each word the index of its tag and that tag's probability."""
    names = setup.classes
    scores = scores[:, None] if scores.ndim == 1 else scores
    if setup.is_decided and scores.shape[1] == 1:
        classes, shares = scores[:, 0].astype(np.int64), np.ones(len(scores))
    else:
        if setup.is_decided:
            of_each = scores.astype(np.float64)
        elif scores.shape[1] == 1:  # A single score says whether a word is of the model's class.
            yes = probabilities.of_labels(scores, setup.scale)
            of_each = np.hstack([1 - yes, yes])
            names = [OUTSIDE, names[-1] if names else _ANY_TYPE]
        else:
            of_each = probabilities.of_classes(scores, setup.scale)
        classes, shares = of_each.argmax(1), of_each.max(1)
    count = max(len(names or ()), int(classes.max(initial=0)) + 1)
    return read_tags([class_name(number, names) for number in range(count)]), classes, shares
