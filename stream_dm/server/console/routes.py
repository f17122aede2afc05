"""The page, its files and its data."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, FastAPI
from fastapi.responses import JSONResponse, Response

from stream_dm.runtime.control import Control
from stream_dm.server.console import views
from stream_dm.server.console.recorder import Recorder

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def add_console(app: FastAPI, control: Control, recorder: Recorder) -> None:
    files = {file.name: file for file in (resources.files(__package__) / "static").iterdir()}
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def page() -> Response:
        return static_file("index.html")

    @router.get("/console/{name}")
    def static_file(name: str) -> Response:
        if name not in files:
            return JSONResponse({"error": "The console has no such file."}, 404)
        return Response(files[name].read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES.get(PurePath(name).suffix))

    @router.get("/api/console/overview")
    def overview() -> Response:
        return _json(views.overview(control, recorder))

    @router.get("/api/console/statement")
    def statement(name: str) -> Response:
        return _json(views.statement_text(control, name))

    @router.get("/api/console/alerts")
    def alerts() -> Response:
        return _json(views.alerts(control.engine, recorder))

    @router.get("/api/console/models")
    def models() -> Response:
        return _json(views.models(control.engine.monitor, recorder))

    @router.get("/api/console/dead-letters")
    def dead_letters() -> Response:
        return _json(views.dead_letters(control.engine.monitor, recorder))

    app.include_router(router)


def _json(content: views.Json) -> Response:
    return JSONResponse(content, headers=_HEADERS)
