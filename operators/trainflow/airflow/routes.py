"""Joins the routes of `pages`. Every route needs a login, and every error is a page."""

from urllib.parse import urlencode

from airflow.api_fastapi.core_api.security import get_user
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException as AnyHTTPException

from trainflow.airflow.pages import actions, downloads, lists, runs
from trainflow.airflow.pages.responses import airflow_path, page
from trainflow.airflow.pages.stores import NoSuchRun
from trainflow.errors import ConfigError, TrainflowError
from trainflow.report.templating import scripts

_TITLES = {400: "That cannot be done", 403: "Not allowed", 404: "Not found", 409: "Not now"}

app = FastAPI(dependencies=[Depends(get_user)], openapi_url=None)
for module in (lists, runs, downloads, actions):
    app.include_router(module.router)


@app.get("/static/{name}")
def script(name: str) -> Response:
    if name not in scripts():
        raise HTTPException(404, "There is no such script.")
    return FileResponse(scripts()[name], headers={"Cache-Control": "private, max-age=31536000, immutable"})


@app.exception_handler(AnyHTTPException)
def _refuse(request: Request, error: AnyHTTPException) -> Response:
    if error.status_code == 401 or error.detail == "Invalid JWT token":
        here = f"{request.url.path}?{request.url.query}".rstrip("?")
        login = f"{airflow_path()}/api/v2/auth/login?{urlencode({'next': here} if request.method == 'GET' else {})}"
        if "text/html" in request.headers.get("accept", ""):
            return RedirectResponse(login, 303)
        return page("message.html", error.status_code, base=None, title="Sign in", login=login)
    close = {"model": error.model, "close": error.close} if isinstance(error, NoSuchRun) else {}
    title = "There is no such run" if close else _TITLES.get(error.status_code, "That did not work")
    return page("message.html", error.status_code, title=title, message=error.detail, **close)


@app.exception_handler(RequestValidationError)
def _explain_request(request: Request, error: RequestValidationError) -> Response:
    message = "\n".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    return page("message.html", 422, title="This address is wrong", message=message)


@app.exception_handler(TrainflowError)
def _explain(request: Request, error: TrainflowError) -> Response:
    status = 400 if isinstance(error, ConfigError) else 502
    return page("message.html", status, title=_TITLES.get(status, "That did not work"), message=str(error))
