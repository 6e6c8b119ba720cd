"""The two things that slurmfit fits."""

from enum import IntEnum


class Resource(IntEnum):
    """Its value is its place in every pair, whether in a tuple, an array or a stored record."""

    MEMORY = 0
    TIME = 1

    def __bool__(self) -> bool:
        # Otherwise memory would be false, like "no resource".
        return True

    def __str__(self) -> str:
        return self.name.lower()


MEMORY, TIME = RESOURCES = tuple(Resource)
