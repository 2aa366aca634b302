"""Describes the routes in OpenAPI.

FastAPI would take a body's model from a route's signature, but then it would also read the body,
with no limits. So the bodies are added here.
"""

from collections.abc import Sequence

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from gateway.fronts.http.admin_api.calls import Command
from gateway.fronts.http.routes import Endpoint, Json, Route

_DESCRIPTION = "Any optional field may also be null."
_ERROR = {"description": "An error. If a field is at fault, the message starts with its name."}


def describe_api(app: FastAPI, posts: Sequence[Endpoint]) -> Json:
    document = get_openapi(
        title="seedspec", version=app.version, description=_DESCRIPTION, routes=app.routes
    )
    references, models = models_json_schema(
        [(post.body, "validation") for post in posts], ref_template="#/components/schemas/{model}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(models["$defs"])
    for post in posts:
        operation = document["paths"][post.path]["post"]
        content = {"application/json": {"schema": references[post.body, "validation"]}}
        is_required = any(it.is_required() for it in post.body.model_fields.values())
        operation["requestBody"] = {"required": is_required, "content": content}
        operation["responses"]["default"] = _ERROR
        if isinstance(post, Route):
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
        if isinstance(post, Command):
            options = post.options.model_json_schema()["properties"].items()
            operation["parameters"] = [{"name": k, "in": "query", "schema": v} for k, v in options]
            if post.is_text:
                operation["responses"]["200"]["content"] = {"text/plain": {}}
    return document
