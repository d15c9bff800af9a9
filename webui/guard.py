"""Stands before Gradio. Whoever reaches the page can run code as the server's user, so other web sites must not."""

import base64
import hmac
import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Gradio's routes to files, proxies, recordings and its editor are not among these.
_ROUTES = re.compile(
    r"(/zh)?(/|/config|/theme\.css|/favicon\.ico|/manifest\.json|/(assets|static|svelte)/.+"
    r"|/gradio_api/(info|app_id|startup-events|cancel|upload|upload_progress|(queue|heartbeat|run|call)/[\w/-]+))?"
)
_HEADERS = {
    # Gradio's scripts need the first two. With no other host allowed, the page cannot call home.
    "content-security-policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


@dataclass
class Guard:
    app: ASGIApp
    hosts: Collection[str]
    """Names and addresses that the page is reached by, beside loopback. Any port goes, for tunnels."""
    login: str | None
    """`user:password`"""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await (self._refusal(scope) or self.app)(scope, receive, send_with_headers)
        else:
            await send({"type": "websocket.close"})

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        address = headers.get("host", "").lower()
        host = re.sub(r":[0-9]+$", "", address).strip("[]")
        if not (is_loopback(host) or host in self.hosts):
            return PlainTextResponse("Unknown host. If it is yours, add it with --allowed_hosts.", 403)
        is_embedded = (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-mode") != "navigate"
        )
        if is_embedded or headers.get("origin", f"http://{address}").lower() not in (
            f"http://{address}",
            f"https://{address}",
        ):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        expected = self.login and b"Basic " + base64.b64encode(self.login.encode())
        if expected and not hmac.compare_digest(headers.get("authorization", "").encode(), expected):
            return PlainTextResponse("Log in.", 401, {"www-authenticate": 'Basic realm="Trainyard", charset="UTF-8"'})
        return (
            None
            if _ROUTES.fullmatch(scope["path"]) and ".." not in scope["path"]
            else PlainTextResponse("Not found.", 404)
        )
