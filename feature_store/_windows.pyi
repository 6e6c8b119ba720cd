def merged(window: bytes, entries: bytes | bytearray, /) -> bytes:
    """The window, which may be empty, with these entries in it. They are joined, in any order."""

def summarise(window: bytes, /) -> bytes: ...
