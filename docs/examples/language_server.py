"""Ask ruff's language server what is wrong with some code."""

import json
import sys
from pathlib import Path

from cuprum import PIPE, start


def send(server, **message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    server.send_sync(b"Content-Length: %d\r\n\r\n%s" % (len(body), body), timeout=30)


def receive(server):
    server.expect_sync("Content-Length:", timeout=30)
    length = int(server.read_until_sync("\r", timeout=30))
    server.expect_sync("\n\r\n", timeout=30)  # The headers end with an empty line.
    return json.loads(server.read_sync(length, timeout=30))


def problems(path):
    document = {"uri": path.absolute().as_uri(), "languageId": "python", "version": 1}
    document["text"] = path.read_text(encoding="utf-8")
    with start([sys.executable, "-m", "ruff", "server"], stdin=PIPE) as server:
        send(server, id=1, method="initialize", params={"capabilities": {}})
        receive(server)
        send(server, method="initialized", params={})
        send(server, method="textDocument/didOpen", params={"textDocument": document})
        while (message := receive(server)).get("method") != "textDocument/publishDiagnostics":
            pass
    return message["params"]["diagnostics"]


if __name__ == "__main__":
    for problem in problems(Path(sys.argv[1])):
        print(problem["range"]["start"]["line"] + 1, problem["message"].splitlines()[0])
