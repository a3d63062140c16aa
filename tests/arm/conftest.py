"""Neither these tests nor their children may find, or leave, code in the user's cache."""

import os
import tempfile

_CACHE = tempfile.TemporaryDirectory(prefix="tarry-tests-")
os.environ["TARRY_CACHE_DIR"] = _CACHE.name
