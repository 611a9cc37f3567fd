"""`load`, the inverse of `Table.save`."""

import os

from pypace._file_format import read
from pypace._table import Table


def load(path: str | os.PathLike[str]) -> Table:
    """The table that `Table.save` wrote, exact to the bit.

    Raises:
        ValueError: The file is damaged, past a limit, or from a later version. The message says
            which.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Table([[2, 1]], [0, 1]).save(path := os.path.join(folder, "line.json"))
    ...     load(path)([0.5])
    array([2.])
    """
    return Table.from_definition(*read(path))
