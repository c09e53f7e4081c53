"""Limits and text handling that all figures share."""

import textwrap

# Layout takes tens of milliseconds a panel, and a larger figure cannot be read.
MAX_PANELS = 100
# Without these options, matplotlib reads a name with two dollar signs as a formula.
PLAIN: dict = {"parse_math": False, "usetex": False}


def at_most(name: str, value: int, limit: int) -> int:
    if value > limit:
        raise ValueError(f"A figure holds at most {limit} of `{name}`; draw several figures. Received: {value}")
    return value


def short(name: str) -> str:
    return "\n".join(textwrap.wrap(name, 24, max_lines=2, placeholder="…"))
