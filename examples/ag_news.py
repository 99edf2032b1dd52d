"""Reads AG News from a CSV file, as spreadsheets and editors save it: a class from 1 to 4, then the text.

A title or notes may stand above the table. If there is a header, it says which columns to read, in any order.
"""

import codecs
import csv
import io
import re
import unicodedata
from pathlib import Path

CLASSES = ("World", "Sports", "Business", "Sci/Tech")
_BY_NAME = {name.lower(): index for index, name in enumerate(CLASSES)}
_BY_NUMBER = {index + 1: index for index in range(len(CLASSES))}
_SEPARATORS = ";\t|,"  # the comma is tried last, since it may be the decimal point of a class such as 3,0
_CLASS_HEADING = re.compile(
    r"(\w+[ _])?(class|label|categor(y|ie)|topic|target)s?[ _]?(\(.*|index|id|name|number|no\.?)?"
)
_TITLE_HEADING = re.compile(r"title|headline")
_BODY_HEADING = re.compile(r"descr|text|body|content|summary")
_ROW_NUMBER_HEADING = re.compile(r"|#|id|index|row|unnamed: 0")
_MARKUP = re.compile(r"# |```|sep=")  # a comment, a Markdown fence, or Excel's note of the separator


class DataError(Exception):
    """Names the file, the line and the cause."""


def _decode(data):
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # Excel's plain "CSV" on Windows


def _clean(fields):
    return [unicodedata.normalize("NFKC", field).strip() for field in fields] or [""]


def _class(cell):
    """The class from 0 to 3 that a cell names, as "3", "3.0" or "Business", or None."""
    try:
        return _BY_NUMBER.get(float(cell.replace(",", ".")))
    except ValueError:
        return _BY_NAME.get(cell.lower())


def _columns(cells):
    """If the row is a header: the column of the class, and those of the text in reading order."""
    headings = dict(enumerate(cell.lower() for cell in cells))
    labels = [column for column, heading in headings.items() if _CLASS_HEADING.fullmatch(heading)]
    if not labels and cells[0][:1].isalpha() and {"title", "description"} <= set(headings.values()) - {headings[0]}:
        labels = [0]  # the usual layout, whatever the class is called
    others = [c for c, heading in headings.items() if c not in labels and not _ROW_NUMBER_HEADING.fullmatch(heading)]
    if not (labels and others):
        return None
    titles = [column for column in others if _TITLE_HEADING.search(headings[column])]
    rest = [column for column in others if column not in titles]
    return labels[0], titles + ([column for column in rest if _BODY_HEADING.search(headings[column])] or rest)


def _find_table(lines):
    """The index of the header's line, or else of the first row's, and the separator."""
    for index, line in enumerate(lines):
        split = {separator: _clean(next(csv.reader([line], delimiter=separator))) for separator in _SEPARATORS}
        for separator, cells in split.items():
            if _class(cells[0]) is not None and len(cells) > 1:
                # With no header to mark where the table begins, only one cell of words is surely not a row of it.
                above = (_clean(next(csv.reader([each], delimiter=separator))) for each in lines[:index])
                rows = (
                    i for i, row in enumerate(above) if (any(row[1:]) or row[0].isdigit()) and not _MARKUP.match(row[0])
                )
                return next(rows, index), separator
            if _columns(cells):
                return index, separator
    return 0, next((character for character in "".join(lines) if character in _SEPARATORS), ",")


def read(path):
    """Returns a (class from 0 to 3, text) for each row."""
    try:
        text = _decode(Path(path).read_bytes())
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    if "\0" in text:
        raise DataError(f"{path}: this is not a text file. Save it as CSV.")
    lines = list(io.StringIO(text, newline=""))
    rows, header, label_column, text_columns, line = [], [], 0, [], 1
    try:
        start, separator = _find_table(lines)
        reader = csv.reader(lines[start:], delimiter=separator, strict=True)
        line = start + 1
        for cells in map(_clean, reader):
            is_blank = not any(cells) or (label_column == 0 or len(cells) == 1) and _MARKUP.match(cells[0])
            cells += [""] * (len(header) - len(cells))
            label = _class(cells[label_column])
            if label is not None:
                beyond_header = cells[len(header) or 1 :]
                words = " ".join(filter(None, [*(cells[column] for column in text_columns), *beyond_header]))
                if not words:
                    raise DataError(f"{path}, line {line}: there is a class but no text.")
                rows.append((label, words))
            elif not rows and (columns := _columns(cells)):
                header, (label_column, text_columns) = cells, columns
            elif not is_blank and cells != header:  # files that were joined repeat their header
                found = cells[label_column][:40]
                raise DataError(f"{path}, line {line}: the class must be 1, 2, 3 or 4, not {found!r}.")
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Is a quotation mark missing?") from None
    if not rows:
        raise DataError(f"{path}: there are no rows of data.")
    return rows
