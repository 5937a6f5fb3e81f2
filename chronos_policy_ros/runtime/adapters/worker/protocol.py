"""Worker protocol: a JSON header line, followed by the raw bytes of the arrays.

Nothing is pickled, so the two sides may have different versions of Python and NumPy.
"""

import json
from collections.abc import Mapping
from io import BufferedIOBase
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array


class Packet(NamedTuple):
    fields: Mapping[str, Any]
    arrays: Mapping[str, Array] = {}

    def encode(self) -> bytes:
        layouts = {name: (array.dtype.str, array.shape) for name, array in self.arrays.items()}
        header = json.dumps([self.fields, layouts]).encode() + b"\n"
        return b"".join([header, *(array.tobytes() for array in self.arrays.values())])

    @classmethod
    def read(cls, file: BufferedIOBase) -> "Packet":
        """Read one packet. Raise EOFError if the peer has closed the connection."""
        header = file.readline()
        if not header.endswith(b"\n"):
            raise EOFError
        fields, layouts = json.loads(header)
        arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in layouts.items()}
        for array in arrays.values():
            if file.readinto(array.data) < array.nbytes:
                raise EOFError
        return cls(fields, arrays)
