"""Content hashes of weights. Arrays are never changed in place, so each is hashed once."""

import weakref

import numpy as np
import xxhash

from calibwb.graph.ir import Arrays

# By id(array). An entry is removed when its array is freed, before the id can be reused.
_digests: dict[int, str] = {}


def compute_fingerprint(arrays: Arrays) -> str:
    """Return a string that identifies the names and the contents of `arrays`."""
    return repr([(name, _hash_array(array)) for name, array in arrays.items()])


def _hash_array(array: np.ndarray) -> str:
    key = id(array)
    if key not in _digests:
        _digests[key] = xxhash.xxh3_64_hexdigest(array.ravel().data)
        weakref.finalize(array, _digests.pop, key, None)
    return _digests[key]
