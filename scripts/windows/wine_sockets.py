"""Has psutil list TCP sockets without their owners. The Windows lane's Python imports this as it starts.

Wine spends 3 ms on each socket in a search for its owner, and then says 0. The tests leave thousands of
closed ones behind.
"""

import ctypes
import socket
import struct
from types import SimpleNamespace

_ROW = struct.Struct("<I4s2s2x4s2s2x")  # MIB_TCPROW
_STATES = {2: "LISTEN", 5: "ESTABLISHED", 8: "CLOSE_WAIT"}


def _connections(_kind: str) -> list[SimpleNamespace]:
    table, size = ctypes.create_string_buffer(2**22), ctypes.c_ulong(2**22)
    if error := ctypes.CDLL("iphlpapi.dll").GetTcpTable(table, ctypes.byref(size), False):
        raise OSError(f"GetTcpTable failed with {error}")
    (count,) = struct.unpack_from("<I", table)
    return [
        SimpleNamespace(status=_STATES[state], laddr=_address(*ends[:2]), raddr=_address(*ends[2:]), pid=0)
        for state, *ends in _ROW.iter_unpack(table.raw[4 : 4 + count * _ROW.size])
        if state in _STATES
    ]


def _address(host: bytes, port: bytes) -> tuple[str, int]:
    return socket.inet_ntoa(host), int.from_bytes(port, "big")


def install() -> None:
    import psutil

    vars(psutil)["net_connections"] = _connections
