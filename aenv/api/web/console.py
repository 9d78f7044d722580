"""Serves the console's page and files from memory. They need no key, and hold no data."""

import secrets
from pathlib import Path
from string import Template
from typing import NamedTuple

from aenv.api.asgi import Scope, Send, header, send_reply
from aenv.api.web.origin import CONSOLE_PATH, VARY, Headers, is_console_path
from aenv.errors import NotFound
from aenv.ids import derived_id

STATIC = Path(__file__).with_name("static")
STATIC_PREFIX = f"{CONSOLE_PATH}/static/"

_MEDIA_TYPES = {
    ".js": b"text/javascript; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".svg": b"image/svg+xml",
}
# 'self' would also allow a guest's file as a script or a style, by a signed URL. Modules inherit
# the nonce of the script that imports them.
_PAGE_POLICY = Template(
    "default-src 'none'; script-src 'nonce-$nonce'; style-src 'nonce-$nonce'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_FILE_POLICY = b"default-src 'none'; frame-ancestors 'none'; sandbox"
_COMMON_HEADERS = [
    # Sandboxes' hosts are of the same site, so each of these must say "origin".
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"origin-agent-cluster", b"?1"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    VARY,
]


class _File(NamedTuple):
    content: bytes
    media_type: bytes
    etag: str


def is_for_console(scope: Scope) -> bool:
    return is_console_path(scope["path"]) and scope.get("method") in ("GET", "HEAD")


class Console:
    def __init__(self) -> None:
        self._files = {
            STATIC_PREFIX + path.relative_to(STATIC).as_posix(): _read(path)
            for path in sorted(STATIC.rglob("*"))
            if path.suffix in _MEDIA_TYPES
        }
        # Without these, a browser would learn of the modules one level of imports at a time.
        preloads = "\n".join(
            f'<link rel="modulepreload" href="{path}" nonce="$nonce">'
            for path in self._files
            if path.endswith(".js")
        )
        self._page = Template((STATIC / "index.html").read_text().replace("$preloads", preloads))

    async def serve(self, scope: Scope, send: Send) -> None:
        """Every address but a file's gets the one page, whose script picks the view."""
        if not scope["path"].startswith(STATIC_PREFIX):
            status, headers, content = self._render_page()
        elif file := self._files.get(scope["path"]):
            status, headers, content = _render_file(file, header(scope, "if-none-match"))
        else:
            raise NotFound("the console has no such file")
        headers += [*_COMMON_HEADERS, (b"content-length", b"%d" % len(content))]
        has_body = status == 200 and scope["method"] == "GET"
        await send_reply(send, status, headers, content if has_body else b"")

    def _render_page(self) -> tuple[int, Headers, bytes]:
        nonce = secrets.token_urlsafe(18)
        headers = [
            (b"content-type", b"text/html; charset=utf-8"),
            (b"content-security-policy", _PAGE_POLICY.substitute(nonce=nonce).encode()),
            (b"cache-control", b"no-store"),
        ]
        return 200, headers, self._page.substitute(nonce=nonce).encode()


def _read(path: Path) -> _File:
    content = path.read_bytes()
    return _File(content, _MEDIA_TYPES[path.suffix], f'"{derived_id(content)}"')


def _render_file(file: _File, known_etag: str | None) -> tuple[int, Headers, bytes]:
    headers = [
        (b"content-type", file.media_type),
        (b"content-security-policy", _FILE_POLICY),
        (b"cache-control", b"no-cache"),
        (b"etag", file.etag.encode()),
    ]
    return 304 if known_etag == file.etag else 200, headers, file.content
