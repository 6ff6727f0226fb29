"""Short keys, by which stored work is told from other work."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]
