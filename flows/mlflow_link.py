"""Links to the embedded MLflow, whose port is known only once `skerry ui` serves it.

They name a path of the embedded Prefect server, which forwards the browser to wherever MLflow is by then.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from skerry.home import home_folder

ROUTE = "/api/mlflow"
PROBE = "/mlflow/address"  # below the API's URL. A server that answers it has the route.


def note_address(url: str) -> None:
    _address_file().write_text(url)


def add_route(app: Any) -> None:
    from starlette.responses import PlainTextResponse, RedirectResponse
    from starlette.routing import Route

    # A browser keeps the link's fragment, which is what names the run.
    app.router.routes.insert(0, Route(ROUTE, lambda _: RedirectResponse(address())))
    app.router.routes.insert(0, Route(f"/api{PROBE}", lambda _: PlainTextResponse(address())))


def address() -> str:
    """Where `skerry ui` last served it, or will by default."""
    with suppress(FileNotFoundError):
        return _address_file().read_text()
    return "http://127.0.0.1:5000"


def _address_file() -> Path:
    return home_folder() / "mlflow.url"
