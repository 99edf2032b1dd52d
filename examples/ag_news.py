"""Reads AG News from a CSV file, as spreadsheets and editors save it: a class from 1 to 4, then the text."""

import codecs
import csv
import io
import re
from pathlib import Path

CLASSES = ("World", "Sports", "Business", "Sci/Tech")
_LABELS = {name: number for number, title in enumerate(CLASSES) for name in (str(number + 1), title.lower())}
_HEADINGS = re.compile(r"class|label|categor|topic|target|title|descr|text", re.IGNORECASE)


class DataError(Exception):
    """Names the file, the line and the cause."""


def _decode(data):
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # Excel's plain "CSV" on Windows


def read(path):
    """Returns a (class from 0 to 3, text) for each row."""
    try:
        text = _decode(Path(path).read_bytes())
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    if "\0" in text:
        raise DataError(f"{path}: this is not a text file. Save it as CSV.")
    # The first field is a class or a heading, so the first separator after it is the file's. Excel may name it: sep=;
    separator = re.search(r"[,;\t|]", text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator[0] if separator else ",", strict=True)
    rows, line, may_be_header = [], 1, True
    try:
        for fields in reader:
            label, *texts = [field.strip() for field in fields] or [""]
            if label.lower() in _LABELS and any(texts):
                rows.append((_LABELS[label.lower()], " ".join(texts).strip()))
                may_be_header = False
            elif label.lower() in _LABELS:
                raise DataError(f"{path}, line {line}: there is a class but no text.")
            elif may_be_header and _HEADINGS.search(label):
                may_be_header = False
            elif (label or any(texts)) and (line, label) != (1, "sep="):
                raise DataError(f"{path}, line {line}: the class must be 1, 2, 3 or 4, not {label[:40]!r}.")
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Is a quotation mark missing?") from None
    if not rows:
        raise DataError(f"{path}: there are no rows of data.")
    return rows
