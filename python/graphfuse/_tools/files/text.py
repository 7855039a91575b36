"""What the text formats share."""


def tidy(data: bytes) -> bytes:
    """Undo what editors do to a text file."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16").encode()
    data = data.removeprefix(b"\xef\xbb\xbf").replace("\N{NO-BREAK SPACE}".encode(), b" ")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").rstrip(b" \n\f\v") + b"\n"


def quoted(text: bytes, start: int = 0) -> str:
    """The line from `start` on, for a message."""
    return repr(text[start : start + 70].partition(b"\n")[0].decode(errors="replace"))
