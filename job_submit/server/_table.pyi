from mmap import mmap

def put(records: mmap, slots: mmap, count: int, arrivals: bytes, /) -> int:
    """Returns the new count of records. A full table takes no new keys."""

def summaries(records: mmap, slots: mmap, keys: tuple[int, ...], fallback: bytes, /) -> bytes: ...
