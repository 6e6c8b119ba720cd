from trainer.inputs import Floats

def rows_and_terms(inputs: Floats, limits: Floats, limits_a_job: int, /) -> tuple[bytes, bytes]: ...
def outlooks(inputs: bytes, weights: bytes, nodes: bytes, leaves: bytes, roots: bytes, /) -> bytes:
    """For each job, its ladder as multiples of its request, then the chance of exceeding each rung."""

def scores(rows: Floats, width: int, nodes: bytes, leaves: bytes, roots: bytes, /) -> bytes: ...
