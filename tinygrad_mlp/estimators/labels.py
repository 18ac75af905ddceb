"""Normalization of column names and category labels."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

# MISSING_MARKERS apply to any column; NUMERIC_MISSING_MARKERS only to numbers and dates.
MISSING_MARKERS = {"", "?", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "#N/D"}
NUMERIC_MISSING_MARKERS = {blank.casefold() for blank in MISSING_MARKERS} | {
    *("na", "n.a.", "nd", "n/d", "n.d.", "none", "nat", "missing", ".", "..", "...", "-", "--"),
    *("\N{EN DASH}", "\N{EM DASH}"),
}
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b]")
SHORT_WORDS = {"no", "on", "ok"}  # words, unlike other labels of two letters
BOOLEAN_TRANSLATIONS = {"verdadeiro": "true", "falso": "false"}  # as Excel saves them in Portuguese


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, remove control characters and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", text)).split())


def normalize_name(name: str) -> str:
    """Return a key for `name` that ignores case, accents, whitespace, dots and underscores.

    >>> normalize_name("Preço médio") == normalize_name("preco_medio")
    True
    """
    return re.sub(r"[\s_.\u0300-\u036f]", "", unicodedata.normalize("NFKD", name).casefold())


def normalize_label(label: str) -> str:
    """Return a key that variants of `label` share. Short codes ('a', 'A') are case-sensitive."""
    if re.fullmatch(r"-?\d+([.,]\d+)?", label):  # ignore leading zeros and a trailing .0
        return re.sub(r"^0+(?=\d)|\.0+$", "", label.replace(",", "."))
    is_code = len(label) <= 2 and label.casefold() not in SHORT_WORDS
    key = label if is_code else unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    return BOOLEAN_TRANSLATIONS.get(key, key)


def to_categories(
    cells: np.ndarray, known_labels: Sequence[str] = ()
) -> tuple[pd.Categorical, dict[str, str]]:
    """Return `cells` as a categorical, and a map from each replaced label to its replacement.

    Variants of a label take its spelling in `known_labels`, or else the most frequent one.
    """
    codes, distinct = pd.factorize(cells.astype(object))
    canonical_labels = {normalize_label(label): label for label in known_labels}
    exact_labels = set(known_labels)
    labels = np.full(len(distinct), None)
    replacements = {}
    for index in np.argsort(-np.bincount(codes), kind="stable").tolist():
        if (label := normalize_text(distinct[index])) not in MISSING_MARKERS:
            canonical = canonical_labels.setdefault(normalize_label(label), label)
            labels[index] = label if label in exact_labels else canonical
            if labels[index] != label:
                replacements[label] = labels[index]
    return pd.Categorical(labels)[codes], replacements
