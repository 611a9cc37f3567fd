import sys

import pytest

from pypace.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in an empty folder, and gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more):
        try:
            status = main([*line.split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
