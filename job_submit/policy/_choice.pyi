"""Each function chooses a multiple of the request, and gives the chance of exceeding it.

With a tuple of terms, that is two floats for one job. With a table, it is two float32 for each job.
"""

from typing import Any

from trainer.inputs import Floats

def means(outlooks: bytes | Floats, terms: tuple[float, ...] | Floats, /) -> Any: ...
def memory_caps(outlooks: bytes | Floats, terms: tuple[float, ...] | Floats, /) -> Any: ...
def time_caps(outlooks: bytes | Floats, terms: tuple[float, ...] | Floats, /) -> Any: ...
