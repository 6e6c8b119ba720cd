def describe(
    summaries: bytes,
    origins: bytes,
    sources: bytes,
    narrow_first: bytes,
    rungs: bytes,
    mib: float,
    seconds: float,
    cpus: float,
    now: float,
    /,
) -> tuple[bytes, bytes, bytes]: ...
