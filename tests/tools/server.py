"""A server on the official Python SDK, for real.rs.

Usage: server.py stdio | http | http-without-handshake

Over HTTP it listens on a free port of the loopback address, and prints its url.
"""

import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("example", log_level="ERROR")


@dataclass
class Forecast:
    city: str
    degrees: int


def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


def forecast(city: str) -> Forecast:
    """Gives the weather in a city."""
    return Forecast(city, 21)


def picture() -> Image:
    """Gives a picture."""
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


def version(context: Context) -> str:
    """Gives the version of MCP that the client speaks."""
    return str(context.protocol_version)


async def wait(marker: str) -> None:
    """Waits until it is cancelled. The file `marker` exists meanwhile."""
    Path(marker).touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(marker).unlink()


async def grow(context: Context) -> None:
    """Adds the tool `late`."""
    server.add_tool(add, name="late")
    if str(context.protocol_version) < "2026":
        await context.session.send_tool_list_changed()
    else:
        await context.notify_tools_changed()


def serve_http(has_handshake: bool) -> None:
    usual = server.streamable_http_app()

    async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if has_handshake or scope["type"] != "http" or b"mcp-protocol-version" in dict(scope["headers"]):
            await usual(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 400})
            await send({"type": "http.response.body", "body": b"The header MCP-Protocol-Version is missing."})

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    for tool in (add, forecast, picture, version, wait, grow):
        server.add_tool(tool)
    if sys.argv[1] == "stdio":
        server.run()
    else:
        serve_http(has_handshake=sys.argv[1] == "http")
