"""Text from a user, a file or a model, made safe to print, and sizes made easy to read."""

import os
import re
import shlex

# What a terminal obeys, what reverses the order in which a line is shown, and the halves that can't be encoded.
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
INERT = "".join(map(chr, [*range(0x05), 0x06, 0x0B, 0x0C, *range(0x10, 0x1B), *range(0x1C, 0x20)]))
"""The control characters that a terminal ignores, or takes for a line's end."""


def printable(text: object, keep: str = "") -> str:
    """With each control character written as in Python, such as `\\x1b`. Tabs, line ends and those in `keep` stay."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], str(text))


def shell_word(text: str) -> str:
    """As one word of a command that can be printed and pasted."""
    if text.isprintable():
        return shlex.quote(text)
    return (
        "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
    )


def gib(size: float) -> str:
    power, unit = (30, "GiB") if size >= 2**30 else (20, "MiB") if size >= 2**17 else (10, "KiB")
    return f"{size / 2**power:.1f} {unit}"
