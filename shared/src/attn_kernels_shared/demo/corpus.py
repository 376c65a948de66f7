"""The demo's text, as UTF-8 bytes."""

import codecs
from pathlib import Path

import charset_normalizer

MIN_BYTES = 2000

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class TextError(Exception):
    """The text cannot be used. The message is one line."""


def _detect(raw: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    # UTF-16 without a mark can be valid UTF-8, but then it is full of NULs.
    if raw.count(0) * 100 <= len(raw) and raw.decode("utf-8", "ignore").encode() == raw:
        return "utf-8"
    best = charset_normalizer.from_bytes(raw).best()
    if best is None:
        return None
    # Code pages that only add a few accents to ASCII cannot be told apart. Take the commonest.
    accented = sum(byte < 128 for byte in raw) > 0.85 * len(raw) and not best.multi_byte_usage
    if accented and len(raw.decode("cp1252", "ignore")) == len(raw):
        return "cp1252"
    return best.encoding


def load_text(path: Path | None, encoding: str | None = None) -> tuple[bytes, str]:
    """Return the text of `path`, or Python's own help topics, and a description of it."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values())).encode(), "Python's help topics"
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    encoding = encoding or _detect(raw)
    if encoding is None:
        raise TextError(f"{path} is not text in an encoding that can be detected: give --encoding")
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise TextError(f"cannot read {path} as {encoding}: {error}") from None
    if not text.strip():
        raise TextError(f"{path} is empty")
    data = text.replace("\r\n", "\n").replace("\r", "\n").encode()
    if len(data) < MIN_BYTES:
        raise TextError(
            f"{path} is too short: it has {len(data)} bytes, and {MIN_BYTES} are needed"
        )
    return data, f"{path}, read as {encoding}"
