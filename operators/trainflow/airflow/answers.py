"""Lets only one answer to an approval through at a time.

Airflow checks whether there is an answer before it locks the row. So the two requests of a double click both write
to it. In turn, the second gets Airflow's own refusal.
"""

import asyncio
from typing import Any


class OneAnswerAtATime:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("method") != "PATCH" or not scope["path"].endswith("/promote/-1/hitlDetails"):
            await self._app(scope, receive, send)
            return
        waiting = [await receive()]  # A client that never sends its body must not keep the turn.

        async def again() -> Any:
            return waiting.pop() if waiting else await asyncio.wait_for(receive(), 10)

        async with self._turn:
            await self._app(scope, again, send)
