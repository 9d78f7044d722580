"""Makes an error's message fit for a public page: one short line that identifies nothing."""

import re
import socket

MAX_LENGTH = 240

# In this order. The ids go too, so that one error of many sandboxes is one line.
_PRIVATE = {
    r"\b\w+://[^\s'\")]+": "<url>",
    r"(?<![\w/])/(?!(?:dev/(?:kvm|fuse|net/tun)|snapshot/(?:load|create))\b)[^\s'\":,;]+": "<path>",
    r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?": "<address>",
    r"(?<![\w:])(?=[\da-f:]*::|(?:\w+:){5})[\da-f]*(?::[\da-f]*){2,7}(?![\w:])": "<address>",
    r"\be2b_\w+|\b(?=[\w-]*\d)[\w-]{20,}|\b[a-z]{20}\b": "<id>",
}


def redact(message: str) -> str:
    text = " ".join("".join(x if x.isprintable() else " " for x in message).split())
    text = re.sub(r"(['\"])/[^'\"]* [^'\"]*\1", "<path>", text.replace("`", "'"))
    for pattern, replacement in _PRIVATE.items():
        text = re.sub(pattern, replacement, text)
    if host := socket.gethostname().partition(".")[0]:
        text = re.sub(rf"\b{re.escape(host)}\b(?:\.[\w-]+)*", "<host>", text, flags=re.IGNORECASE)
    if len(text) > MAX_LENGTH:  # A log's last lines say the most.
        text = f"{text[: MAX_LENGTH // 3]} … {text[-(2 * MAX_LENGTH // 3) :]}"
    return text
