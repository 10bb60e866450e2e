"""The routes."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from gpuvalet.web import metrics
from gpuvalet.web.feed import Feed

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def make_app(feed: Feed) -> Starlette:
    async def index(_: Request) -> Response:
        return PlainTextResponse("gpuvalet: the metrics for Prometheus are at /metrics\n", headers=_HEADERS)

    async def scrape(_: Request) -> Response:
        return Response(metrics.render(await feed.latest()), media_type=metrics.CONTENT_TYPE, headers=_HEADERS)

    return Starlette(routes=[Route("/", index), Route("/metrics", scrape)])
