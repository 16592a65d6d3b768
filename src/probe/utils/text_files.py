"""Text files as editors and other systems save them."""

import json


def decode(raw: bytes) -> str:
    try:
        # JSON's rule for telling UTF-8, -16 and -32 apart holds for any text that starts in ASCII.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        is_cut = error.end == len(raw) and error.reason != "invalid start byte" and len(raw) - error.start < 4
        text = raw[: error.start].decode(json.detect_encoding(raw)) if is_cut else raw.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").lstrip("\ufeff").rstrip("\x1a\0")
