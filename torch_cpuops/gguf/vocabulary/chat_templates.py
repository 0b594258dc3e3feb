"""A file's chat templates, in the form that transformers takes."""

import json

from ..metadata import Metadata

_KEY = "tokenizer.chat_template"


def read_templates(metadata: Metadata) -> dict[str, str]:
    """By name. transformers takes `tool_use` when there are tools, and otherwise `default`."""
    keys = [key for key in metadata if key == _KEY or key.startswith(f"{_KEY}.")]
    return {key[len(_KEY) + 1 :] or "default": text for key in keys if (text := metadata.text(key))}


def template_keys(templates: str | dict[str, str] | None) -> dict[str, str | list[str]]:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates or ""}
    default = named.pop("default", "")
    keys: dict[str, str | list[str]] = {f"{_KEY}.{name}": text for name, text in named.items()}
    keys |= {_KEY: default, f"{_KEY}s": list(named)}
    return {key: value for key, value in keys.items() if value}


def chat_template(
    metadata: Metadata, first_token: str | None, variables: dict[str, str]
) -> str | dict[str, str] | None:
    """Each template sets the `variables` that it names, and writes `first_token`, the BOS."""

    def completed(template: str) -> str:
        # Jinja drops the line break after a tag, so the template still starts on its own line.
        lines = [
            f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
            for name, text in variables.items()
            if name in template
        ]
        if first_token and first_token not in template and "bos_token" not in template:
            lines.append("{{ bos_token }}{# add_bos_token #}\n")
        return "".join(lines) + template

    templates = {name: completed(text) for name, text in read_templates(metadata).items()}
    return templates if templates.keys() - {"default"} else templates.get("default")
