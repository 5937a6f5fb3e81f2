"""Training, from bags to a bundle. Requires torch."""

import os

_MAX_HUB_TIMEOUT_S = 86_400
# The hub's client reads this on import, and overflows on a timeout of over 24 days, which hosts
# behind a mirror may set.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > _MAX_HUB_TIMEOUT_S:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_HUB_TIMEOUT_S)
