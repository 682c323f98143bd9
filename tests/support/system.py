"""This system's own words for errors of files."""

from pathlib import Path

import pytest


def _words_for(action):
    with pytest.raises((FileNotFoundError, NotADirectoryError)) as caught:
        action()
    return caught.value.strerror


_ABSENT = Path(__file__).with_name("absent")
NO_FILE = _words_for(_ABSENT.stat)
NO_FOLDER = _words_for((_ABSENT / "inner").mkdir)
NOT_A_FOLDER = _words_for(Path(__file__, "inner").mkdir)
