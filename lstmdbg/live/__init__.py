"""A live PyTorch model: `from_torch` opens it, and `watch` follows it through the user's own loop."""

import random

# This is imported on first use, often after the user has seeded; Rich draws a random number when it is imported.
_state = random.getstate()
try:
    from lstmdbg.live.opening import from_torch
    from lstmdbg.live.watching import Captured, watch
finally:
    random.setstate(_state)

__all__ = ["Captured", "from_torch", "watch"]
