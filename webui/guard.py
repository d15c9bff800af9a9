"""Stands before Gradio. Whoever uses the page can run code as the server's user, so other users and sites must not."""

import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from webui.login import Login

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
    login: Login

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await self._answer(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        refusal = self._refusal(request)
        cookie = None if refusal else self.login.welcome(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if cookie:
                    headers.append("set-cookie", cookie)
            await send(message)

        await (refusal or self.app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        headers = request.headers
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
        if not self.login.admits(request):
            return self.login.refusal()
        path = request.scope["path"]
        if not _ROUTES.fullmatch(path) or ".." in path:
            return PlainTextResponse("Not found.", 404)
        return None
