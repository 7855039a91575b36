"""What the text formats share."""


def tidy(data: bytes) -> bytes:
    """Undo what editors do to a text file."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16").encode()
    data = data.removeprefix(b"\xef\xbb\xbf")
    for old, new in (("\N{NO-BREAK SPACE}".encode(), b" "), (b"\r\n", b"\n"), (b"\r", b"\n")):
        if old[:1] in data:  # one byte is far quicker to look for
            data = data.replace(old, new)
    is_tidy = data.endswith(b"\n") and data[-2:].strip()
    return data if is_tidy else data.rstrip(b" \n\f\v") + b"\n"


def quoted(text: bytes, start: int = 0) -> str:
    """The line from `start` on, for a message."""
    return repr(text[start : start + 70].partition(b"\n")[0].decode(errors="replace"))
