"""Finds the fonts that a PDF embeds."""

from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.font_manager import findSystemFonts
from matplotlib.ft2font import FaceFlags, FT2Font


def bundled_font(name: str) -> Path:
    return Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")


def installed_font_with(letter: str) -> str | None:
    return next((path for path in _installed_fonts() if ord(letter) in _letters_of(path)), None)


@cache
def _installed_fonts() -> list[str]:
    """Plain faces first, which have the shortest names or say that they are regular."""
    return sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, len(Path(path).name), path))


@cache
def _letters_of(path: str) -> frozenset[int]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return frozenset()
    has_outlines = FaceFlags.SCALABLE in font.face_flags and FaceFlags.COLOR not in font.face_flags
    return frozenset(font.get_charmap() if has_outlines else ())
