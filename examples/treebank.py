"""Reads the words, universal tags and heads of a CoNLL-U file, plain or gzipped."""

import gzip
import re
from pathlib import Path
from typing import NamedTuple

SKIPPED = re.compile(r"$|#|\d+[-.]\d+\s")  # a blank line, a comment, a multiword token or an empty node


class Sentence(NamedTuple):
    words: list
    tags: list
    heads: list  # counted from 1, with 0 for the root
    line: int


def read(path):
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except (UnicodeError, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}: damaged, or not UTF-8 text ({error})") from error
    sentences = []
    for number, line in enumerate(lines, 1):
        if SKIPPED.match(line):
            continue
        columns = [column.strip() for column in line.split("\t" if "\t" in line else None)]
        if len(columns) != 10 or not (columns[0].isdecimal() and columns[6].isdecimal()):
            raise ValueError(
                f"{path}, line {number}: expected 10 columns with a numeric ID and HEAD, got {line!r:.70}"
            )
        if int(columns[0]) == 1:
            sentences.append(Sentence([], [], [], number))
        if not sentences or int(columns[0]) != len(sentences[-1].words) + 1:
            raise ValueError(f"{path}, line {number}: word {columns[0]} is out of order")
        sentences[-1].words.append(columns[1])
        sentences[-1].tags.append(columns[3].upper())
        sentences[-1].heads.append(int(columns[6]))
    for sentence in sentences:
        if max(sentence.heads) > len(sentence.heads):
            raise ValueError(f"{path}, line {sentence.line}: a head lies past the end of this sentence")
    if not sentences:
        raise ValueError(f"{path}: no sentences")
    return sentences
