"""Serves commands by FastAPI under uvicorn, or by aiohttp, on a listening socket that it inherits.

The garbage collector is off, so a run that only a collection would stop counts as left behind.
"""

import gc
import signal
import socket
import sys

from cuprum import iter_bytes, run, shell

COMMANDS = {
    "numbers": ["seq", 500_000],
    "endless": shell("yes | cat"),
    "silent": shell("echo started; sleep 60 & wait"),
    "failing": shell("seq 1000; exit 1"),
    "slow": shell("seq 1000; sleep 60"),
    "copy": ["cat"],
}


def timeout_of(name):
    return 1 if name == "slow" else 60


def serve_by_fastapi(listener):
    import uvicorn
    from fastapi import FastAPI, Request, UploadFile
    from fastapi.responses import Response, StreamingResponse

    app = FastAPI()

    @app.get("/{name}")
    async def stream(name: str):
        return StreamingResponse(iter_bytes(COMMANDS[name], timeout=timeout_of(name)))

    @app.post("/copy")
    async def copy(request: Request):
        return StreamingResponse(iter_bytes(["cat"], input=await request.body(), timeout=60))

    @app.post("/contested/{how}")
    async def contested(how: str, request: Request):
        async def refusal():
            try:
                if how == "run":
                    await run(["cat"], input=request.stream(), timeout=60)
                await anext(chunks)
            except ValueError as error:
                yield str(error)

        chunks = iter_bytes(["cat"], input=request.stream(), timeout=60)
        return StreamingResponse(chunks if how == "plain" else refusal())

    @app.post("/count")
    async def count(request: Request):
        return Response((await run(["wc", "-c"], input=request.stream(), timeout=60)).stdout)

    @app.post("/upload")
    async def upload(file: UploadFile):
        return StreamingResponse(iter_bytes(["cat"], input=file, timeout=60))

    @app.post("/spooled")
    async def spooled(file: UploadFile):
        return StreamingResponse(iter_bytes(["cat"], stdin=file.file, timeout=60))

    @app.post("/uncontested")
    async def uncontested(request: Request):
        # With this version of ASGI, the response leaves the request alone.
        request.scope["asgi"] = {"spec_version": "2.4"}
        return StreamingResponse(iter_bytes(["cat"], input=request.stream(), timeout=60))

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def serve_by_aiohttp(listener):
    from aiohttp import web

    async def stream(request):
        response, name = web.StreamResponse(), request.match_info["name"]
        await response.prepare(request)
        await run(COMMANDS[name], input=request.content, stdout=response, timeout=timeout_of(name))
        return response

    async def count(request):
        result = await run(["wc", "-c"], input=request.content, timeout=60)
        return web.Response(text=result.stdout)

    app = web.Application()
    app.add_routes([web.post("/count", count), web.route("*", "/{name}", stream)])
    web.run_app(app, sock=listener, handler_cancellation=True, shutdown_timeout=0.1, print=None)


gc.disable()
signal.alarm(120)
globals()[f"serve_by_{sys.argv[1]}"](socket.socket(fileno=int(sys.argv[2])))
