"""Who may ask: the API keys, and the checks that keep web pages away from a server on loopback."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable, Mapping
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
    """The server's own `api_key` opens everything. Each of `model_keys` opens only the names that have it.

    A name with none is open to whoever has the server's key, or to all if there is no such key.
    """

    def __init__(
        self,
        model_keys: Mapping[str, str | None],
        api_key: str | None,
        origins: Iterable[str],
        hosts: Iterable[str],
    ) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("the API key is empty")
        if isinstance(origins, str) or isinstance(hosts, str):
            raise TypeError("the allowed origins and hosts are lists, not strings")
        self._key = None if api_key is None else _digest(api_key.strip().encode())
        self._keys = {
            name: _digest(key.strip().encode()) if key else None for name, key in model_keys.items()
        }
        if self._key and self._key in self._keys.values():
            raise ValueError("a model's api_key is the server's own, which opens every model; choose another")
        self.open_names = [] if self._key else [name for name, key in self._keys.items() if not key]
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

    def is_operator(self, request: Request) -> bool:
        return _offers(request, self._key) if self._key else not any(self._keys.values())

    def names_for(self, request: Request) -> list[str]:
        """List the models that a request may see and call."""
        if self.is_operator(request):
            return list(self._keys)
        return [name for name, key in self._keys.items() if key and _offers(request, key)] or self.open_names

    def check(self, request: Request) -> list[str]:
        """Return `names_for` a request. Raises `Refusal` if there are none."""
        self.check_source(request)
        if not (names := self.names_for(request)):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")
        return names


def _offers(request: Request, digest: bytes) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return any(hmac.compare_digest(_digest(key.strip().encode("latin-1")), digest) for key in offered)
