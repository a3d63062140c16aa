"""Every case that fails, by its reason. Cases that only a rounding decides may pass elsewhere."""

import re

# Each is a pattern for "backend check name".
EXCEPTIONS = {
    "The device has no sparse tensors, and refuses them.": [
        r"\w+ \w+ (sparse\.mm\.reduce|sparse\.sampled_addmm|to_sparse)",
    ],
}


def reason_for(backend, check, name):
    case = f"{backend} {check} {name}"
    reasons = (
        why for why, patterns in EXCEPTIONS.items() if any(re.fullmatch(p, case) for p in patterns)
    )
    return next(reasons, None)
