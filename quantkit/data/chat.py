"""This module finds a model's chat template, and renders conversations with it as transformers does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from quantkit.core.errors import QuantkitError, one_line
from quantkit.data.table import whole_characters
from quantkit.files.text import read_json, read_text

if TYPE_CHECKING:
    import jinja2

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_CONFIG = "tokenizer_config.json"
# Some templates write today's date. It is fixed, so that a command gives the same model on any day.
_TODAY = datetime(2025, 1, 15, 12)


@dataclass(frozen=True)
class Conversation:
    """A conversation has messages, each with a role and a content, and the tools that the assistant may call."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Any] | None = None

    @classmethod
    def of(cls, **contents: str) -> "Conversation":
        """Build a conversation from the content of each role, in order. An empty content is left out."""
        return cls([{"role": role, "content": content} for role, content in contents.items() if content])

    @property
    def is_answered(self) -> bool:
        return bool(self.messages[-1]["role"] == "assistant")

    def unanswered(self) -> "Conversation":
        """Return the conversation as it stood before the assistant's closing message, if it has one."""
        if self.is_answered and len(self.messages) > 1:
            return Conversation(self.messages[:-1], self.tools)
        return self


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template turns a conversation into the text that a model reads, with all its special tokens."""

    path: Path
    # This maps each template's name to its source. A model that has only one calls it "default".
    sources: Mapping[str, str]
    # These are the variables, such as `bos_token`, by which a template writes special tokens.
    special_tokens: Mapping[str, Any]

    def render(self, conversation: Conversation, name: str) -> str:
        """Return a conversation's text, which opens the assistant's turn if that comes next. `name` is for errors."""
        kind = "tool_use" if conversation.tools and "tool_use" in self.sources else "default"
        template = self._compiled.get(kind)
        if template is None:
            raise QuantkitError(f"{self.path}: none of its chat templates is named 'default'. Give one that name.")
        try:
            text = template.render(
                messages=conversation.messages,
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=not conversation.is_answered,
                **self.special_tokens,
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise QuantkitError(
                f"{name}: the chat template in {self.path} refuses it ({one_line(error, 200)}). "
                "Use the roles and contents that the model takes."
            ) from error
        return whole_characters(text)

    @cached_property
    def _compiled(self) -> dict[str, "jinja2.Template"]:
        try:
            from jinja2 import TemplateSyntaxError
        except ImportError as error:
            raise QuantkitError("A chat template needs the `text` extra. Run `pip install jinja2`.") from error
        sandbox = _sandbox()
        try:
            return {kind: sandbox.from_string(source) for kind, source in self.sources.items()}
        except TemplateSyntaxError as error:
            raise QuantkitError(
                f"{self.path}: its chat template is not valid Jinja ({one_line(error, 100)}). Use the model's own."
            ) from error


def has_chat_template(tokenizer_file: Path) -> bool:
    """Return whether a chat template goes with a tokenizer, be it valid or not."""
    config = _settings(tokenizer_file.with_name(TOKENIZER_CONFIG))
    return tokenizer_file.with_name(TEMPLATE_FILE).is_file() or bool(config.get("chat_template"))


def chat_template_beside(tokenizer_file: Path) -> ChatTemplate | None:
    """Return the chat template that goes with a tokenizer, if any. A file of its own overrides the config's."""
    config_file = tokenizer_file.with_name(TOKENIZER_CONFIG)
    config = _settings(config_file)
    template_file = tokenizer_file.with_name(TEMPLATE_FILE)
    if template_file.is_file():
        path = template_file
        sources = {"default": read_text(template_file)}
    else:
        path = config_file
        sources = _named_sources(config_file, config.get("chat_template"))
    if not any(sources.values()):
        return None
    older_config = _settings(tokenizer_file.with_name("special_tokens_map.json"))
    return ChatTemplate(path, sources, _special_tokens(older_config) | _special_tokens(config))


def _settings(path: Path) -> dict[str, Any]:
    found = read_json(path) if path.is_file() else {}
    if not isinstance(found, dict):
        raise QuantkitError(f"{path}: must hold a JSON object. Export the model again.")
    return found


def _named_sources(path: Path, entry: Any) -> dict[str, str]:
    """Read a config's `chat_template`, which is one template or a list of named ones."""
    if not entry:
        return {}
    if isinstance(entry, str):
        return {"default": entry}
    try:
        return {str(named["name"]): str(named["template"]) for named in entry}
    except (KeyError, TypeError) as error:
        raise QuantkitError(
            f"{path}: its chat_template must be a text, or a list of names with templates. Use the model's own."
        ) from error


def _special_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the special tokens that a config names. Each is written as its text, or as an object with that content."""
    tokens: dict[str, Any] = {}
    for key, value in config.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            tokens[key] = text
    return tokens


def _sandbox() -> "jinja2.Environment":
    """Return an environment with what templates are written for. A template comes with a model, and is not trusted."""
    from jinja2.ext import Extension
    from jinja2.nodes import Node
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """This tag marks the assistant's words for training, and changes nothing in the text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    extensions: list[str | type[Extension]] = [GenerationTag, "jinja2.ext.loopcontrols"]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _plain_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: _TODAY.strftime(format)
    return sandbox


def _plain_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Write JSON as it is. Jinja's own filter sorts the keys, and escapes the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
