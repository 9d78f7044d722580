"""Keeps the values of a build's secrets out of its log. No I/O."""

import re
from collections.abc import Iterable

MASK = b"****"
# A shorter line of a longer secret, such as a brace, would match all over the log.
MIN_LINE_SIZE = 4


class Redactor:
    """Masks each line of each secret, wherever the chunks of output happen to end."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        lines = {
            line
            for secret in secrets
            for line in map(bytes.strip, secret.splitlines())
            if line and (len(line) >= MIN_LINE_SIZE or line == secret.strip())
        }
        self._longest = max(map(len, lines), default=0)
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(lines, key=len, reverse=True))))
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        """Return the output that can be shown so far."""
        if not self._longest:
            return chunk
        text = self._held + chunk
        # What lies after this may be the start of a secret's line.
        end = max(text.rfind(b"\n") + 1, len(text) - self._longest + 1, 0)
        for found in self._pattern.finditer(text):
            end = found.end() if found.start() < end < found.end() else end
        self._held = text[end:]
        return self._pattern.sub(MASK, text[:end])

    def finish(self) -> bytes:
        return self.feed(b"\n" if self._held else b"")
