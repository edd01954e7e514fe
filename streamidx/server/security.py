"""Decides which requests are answered, and sets the headers that confine the page."""

import hmac
import ipaddress
import logging
import os
import re
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamidx.errors import OptionError, StreamidxError
from streamidx.messages import translate_flags

log = logging.getLogger(__name__)

# Failed attempts are not rate-limited, so a token must be too long to guess.
_TOKEN = re.compile(r"[!-~]{16,}")
_HOST_HEADER = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([^:\[\]]+))(?::[0-9]+)?")
# What may be an absolute path, up to a space or a quote, and its first component.
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.])((/[\w.-]{1,255})[^\s'"`]*)(?<![.,:;?)])""")
_RESPONSE_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        b"base-uri 'none'; form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    """No name is resolved: DNS rebinding makes any name resolve to a loopback address."""
    address = _parse_address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def check_token(token: str) -> None:
    if not _TOKEN.fullmatch(token):
        raise OptionError(
            "A token has at least 16 ASCII characters and no spaces. Generate one with: openssl rand -hex 16"
        )


def make_error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": message.encode(errors="backslashreplace").decode()}, status, headers)


def redact_paths(error: StreamidxError, index_path: Path, client_text: str) -> str:
    """Return the error's message with INDEX for the index. If it names any other path, withhold all of it.

    Where a path ends cannot be told, since it may have spaces or be escaped or truncated. `client_text` is what the
    client sent, which a message may repeat.
    """
    message = translate_flags(error.flag_message.replace(str(index_path), "INDEX"), error.user_texts)
    if all(path in client_text or not os.path.lexists(root) for path, root in _ABSOLUTE_PATH.findall(message)):
        return message
    log.warning("A response omits this message, which names a path: %s", error)
    problem = (
        "The id names no single document." if isinstance(error, LookupError) else "The request cannot be answered."
    )
    return f"{problem} The server's log has the details."


class SecurityMiddleware:
    """Without a token, only loopback clients that name a loopback host are answered. With one, it guards the data."""

    def __init__(self, app: ASGIApp, token: str | None, public_paths: frozenset[str]) -> None:
        self._app, self._token, self._public_paths = app, token, public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_RESPONSE_HEADERS]
            await send(message)

        rejection = self._check_request(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._token is None:
            host = _HOST_HEADER.fullmatch(headers.get("host", ""))
            client = _parse_address(scope["client"][0]) if scope.get("client") else None
            if host and is_loopback(host[1] or host[2]) and (client is None or client.is_loopback):
                return None
            return make_error_response(403, "Without a token, this server answers only at localhost or 127.0.0.1.")
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), self._token.encode()):
            return None
        if scope["path"].removeprefix(scope.get("root_path", "")) in self._public_paths:
            return None
        message = "The token is missing or incorrect. Send the header Authorization: Bearer TOKEN."
        return make_error_response(401, message, {"WWW-Authenticate": "Bearer"})


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
