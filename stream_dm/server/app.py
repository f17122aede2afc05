"""The routes."""

import uvicorn
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse, Response

from stream_dm.runtime.monitor import Monitor
from stream_dm.server.metrics import CONTENT_TYPE, scrape


def make_server(monitor: Monitor) -> uvicorn.Server:
    config = uvicorn.Config(
        _make_app(monitor),
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
    )
    return uvicorn.Server(config)


def _make_app(monitor: Monitor) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(
        title="stream-dm",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """The plan's metrics and the engine's own, for Prometheus."""
        return Response(scrape(monitor), media_type=CONTENT_TYPE)

    @app.get("/healthz", response_class=PlainTextResponse)
    async def healthz() -> str:
        """Answers for as long as the process runs."""
        return "ok\n"

    @app.get("/readyz", response_class=PlainTextResponse)
    async def readyz() -> Response:
        """503, with the reasons, while the engine recovers or cannot reach a source or sink."""
        reasons = monitor.not_ready()
        return PlainTextResponse("\n".join(reasons or ["ok"]) + "\n", 503 if reasons else 200)

    return app
