"""The main of an embedded Prefect server's process: `server SOCKET_FD DATABASE`."""

import asyncio
import gc
import socket
import sys
from contextlib import nullcontext
from pathlib import Path

from skerry.flows.mlflow_link import add_route
from skerry.home import migrating
from skerry.libraries import collector_paused


async def _serve(listener: socket.socket, database: Path) -> None:
    with collector_paused():
        import uvicorn
        from prefect.server.api import background_workers
        from prefect.server.api.server import create_app
        from prefect.server.database import provide_database_interface
        from prefect.settings import get_current_settings

        with migrating(database):
            await provide_database_interface().create_db()
        has_ui = get_current_settings().server.ui.enabled
        if not has_ui:
            # It polls on the model's cores, only to clear old events away. `skerry ui` does that as well.
            background_workers.background_worker = lambda *_, **__: nullcontext()  # type: ignore[assignment]
        app = create_app(ephemeral=not has_ui)
        gc.freeze()  # so that no later collection, on the model's cores, goes through all that
    add_route(app)
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2)
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])))
