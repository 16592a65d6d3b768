"""Turns the bytes of a text file into text, however an editor or another system has saved it."""

import codecs
import json

# For what is not Unicode. cp1252 leaves five bytes undefined. cp437 has a character for each, so that a file in any
# other code page still has its ASCII read rightly.
_CODE_PAGES = ("cp1252", "cp437")


def decode(raw: bytes) -> str:
    """The text, with plain line ends and spaces, and without a byte order mark or an end-of-file mark."""
    import charset_normalizer  # it is slow to import, and most ranks read no text file

    # Its statistics mistake short files, so it gets next to no sample. The first candidate that fits every byte wins.
    candidates = [_unicode_form(raw), *_CODE_PAGES]
    matches = charset_normalizer.from_bytes(
        raw, cp_isolation=candidates, steps=1, chunk_size=0, preemptive_behaviour=False
    )
    text = str(matches.best())
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return text.lstrip("\ufeff").rstrip("\x1a\0")


def without_cut_character(raw: bytes) -> bytes:
    """Drop the first bytes of a character from the end of a file whose writer was killed."""
    decoder = codecs.getincrementaldecoder(_unicode_form(raw))(errors="ignore")
    decoder.decode(raw)
    unfinished, _ = decoder.getstate()
    return raw.removesuffix(unfinished)


def _unicode_form(raw: bytes) -> str:
    """JSON's rule for telling UTF-8, -16 and -32 apart holds for any text that starts in ASCII."""
    return json.detect_encoding(raw).removesuffix("-sig")
