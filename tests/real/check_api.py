"""Checks the admin API's description, and calls every operation in it. The arguments are the API's URL and an image."""

import json
import sys
import urllib.error
import urllib.request

import jsonschema
from openapi_spec_validator import validate

base, image = sys.argv[1:]
description = json.load(urllib.request.urlopen(f"{base}/openapi.json"))
validate(description)


def close(schema):
    """Makes a field that the description lacks an error."""
    if isinstance(schema, dict):
        if "properties" in schema:
            schema["additionalProperties"] = False
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else []:
        close(inner)


def resolve(item):
    return description["components"]["responses"][item["$ref"].split("/")[-1]] if "$ref" in item else item


def call(method, path, operation, name):
    body = json.dumps({"image": name}).encode() if "requestBody" in operation else None
    request = urllib.request.Request(f"{base}{path}?name={name}&files=true", body, method=method.upper())
    try:
        answer = urllib.request.urlopen(request)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    described = resolve(operation["responses"].get(str(answer.status), operation["responses"]["default"]))
    schema = described["content"][answer.headers["content-type"]]["schema"]
    jsonschema.validate(json.load(answer), schema | {"components": description["components"]})
    return answer.status


close(description["components"]["schemas"])
for path, operations in description["paths"].items():
    for method, operation in operations.items():
        assert call(method, path, operation, image) in (200, 202), path
        if "requestBody" in operation:
            assert call(method, path, operation, "elsewhere.test/app") == 400, path
        print(method, path)
