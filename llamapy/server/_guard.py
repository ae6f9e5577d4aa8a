"""Who may ask: the API key, and the checks that keep web pages away from a server on loopback."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from .._wire.refusal import Refusal


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _digest(key: bytes) -> bytes:
    """Hash a key, so that the time to compare two does not even tell their lengths."""
    return hashlib.sha256(key).digest()


class Guard:
    def __init__(self, api_key: str | None, origins: Iterable[str], hosts: Iterable[str]) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("the API key is empty")
        if isinstance(origins, str) or isinstance(hosts, str):
            raise TypeError("the allowed origins and hosts are lists, not strings")
        self._key = None if api_key is None else _digest(api_key.strip().encode())
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        self._hosts = {"0.0.0.0", *(host.lower() for host in hosts)}

    def check_source(self, request: Request) -> None:
        """Refuse a foreign origin or host.

        Any page can post to loopback, and read the answer if it points a name of its own there.
        """
        host, origin = request.headers.get("host", "localhost").lower(), request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        arrived_at = (request.scope.get("server") or [""])[0]
        if is_loopback(arrived_at) and not (is_loopback(name) or {name, "*"} & self._hosts):
            raise Refusal(403, f"the Host {host} is not this machine; see --allow-host", "foreign_host")
        if (
            origin
            and origin.partition("://")[2].lower() != host
            and not {origin.lower(), "*"} & {*self.origins}
        ):
            raise Refusal(403, f"pages at {origin} may not call; see --allow-origin", "foreign_origin")

    def has_key(self, request: Request) -> bool:
        if self._key is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        return any(hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key) for key in offered)

    def check(self, request: Request) -> None:
        self.check_source(request)
        if not self.has_key(request):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")
