"""Serve a search page and a read-only JSON API.

New commits are picked up while it runs. Any address but loopback requires a token, from --token-file or the
environment variable STREAMIDX_TOKEN.
"""

import argparse
import os
import socket
from pathlib import Path

from streamidx.cli.flags import add_index_argument
from streamidx.cli.terminal import print_notice
from streamidx.errors import OptionError

# Seconds that requests in flight get after Ctrl-C.
_SHUTDOWN_TIMEOUT = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("--host", metavar="127.0.0.1", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", metavar="8000", type=int, default=8000, help="the port; 0 picks a free one")
    parser.add_argument("--token-file", metavar="FILE", type=Path, help="a file with the token that clients must send")


def run(arguments: argparse.Namespace) -> None:
    try:
        from streamidx.server import create_app
    except ImportError as error:
        raise OptionError(str(error)) from None
    import uvicorn

    from streamidx import api
    from streamidx.server.handlers import search_documents
    from streamidx.server.schemas import SearchParameters
    from streamidx.server.security import is_loopback

    host, token = arguments.host, os.environ.get("STREAMIDX_TOKEN")
    if arguments.token_file is not None:
        token = arguments.token_file.read_text("utf-8-sig", "replace").strip()
    if token is None and not is_loopback(host):
        raise OptionError(
            f"--host {host!r} is not a loopback address, so it requires a token. Pass --token-file, or set "
            "STREAMIDX_TOKEN. Generate one with: openssl rand -hex 16"
        )
    app = create_app(arguments.index, token)
    with _open_listener(host, arguments.port) as listener:
        # Loads the search kernels, which the first request would otherwise wait for.
        search_documents(api.open(arguments.index), SearchParameters.model_validate({"q": "warm up", "text": False}))
        url_host = f"[{host}]" if ":" in host else host
        print_notice(f"Serving {arguments.index} at http://{url_host}:{listener.getsockname()[1]}/ (Ctrl-C stops)")
        # An access log would record users' queries.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT
        )
        uvicorn.Server(config).run([listener])


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise OptionError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
