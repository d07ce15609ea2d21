"""The JSON Schema of a settings file. Running this module stores it."""

import json
from typing import Any

from remotetune.installation import PACKAGE
from remotetune.recipes.config.loading import FILE_FORMAT_VERSION, NOT_SETTINGS
from remotetune.recipes.config.sections import DataConfig, Section
from remotetune.recipes.config.tuning_config import SHORTHANDS, TuningConfig

FILE = PACKAGE / "config.schema.json"


def generate() -> str:
    schema = _of_section(TuningConfig)
    schema["properties"] |= {"format_version": {"const": FILE_FORMAT_VERSION}}
    schema["properties"] |= {name: {"description": "ignored"} for name in NOT_SETTINGS}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "remotetune settings"}
    schema["$defs"] = DataConfig.model_json_schema()["$defs"]
    return json.dumps(head | schema, indent=1) + "\n"


def _of_section(kind: type[Section]) -> dict[str, Any]:
    properties = kind.model_json_schema()["properties"]
    for name, field in kind.model_fields.items():
        properties[name].pop("title", None)
        if isinstance(field.default, Section):
            # An empty YAML section is null.
            kinds = ["object", "null", *["string"] * (name in SHORTHANDS)]
            properties[name] = _of_section(type(field.default)) | {"type": kinds}
    return {"type": "object", "additionalProperties": False, "properties": properties}


if __name__ == "__main__":
    FILE.write_text(generate(), "utf-8")
