"""The demo's text, as UTF-8 bytes."""

from pathlib import Path

import charset_normalizer

MIN_BYTES = 2000


class TextError(Exception):
    """The text cannot be used. The message is one line."""


def load_text(path: Path | None, encoding: str | None = None) -> tuple[bytes, str]:
    """Return the text of `path`, or Python's own help topics, and a description of it."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values())).encode(), "Python's help topics"
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    doubt = ""
    if encoding is None:
        if (best := charset_normalizer.from_bytes(raw).best()) is None:
            raise TextError(f"{path} is not text in an encoding that is known: give --encoding")
        encoding = best.encoding
        if not encoding.startswith(("utf", "ascii")):
            doubt = " (a guess, as the file names no code page: --encoding overrides it)"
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
    return data, f"{path}, read as {encoding}{doubt}"
