"""This module reads conversations from a table: lists of messages, or prompts with their completions."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.data.chat import Conversation
from quantkit.data.table import Lines, cell, column_among

_LIST_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_COMPLETION_HEADINGS = ("completion", "response")


def holds_messages(rows: Lines, column: int) -> bool:
    """Return whether a column holds lists of messages. A column of plain texts may be called "messages" too."""
    cells = (cell(row, column) for _, row in rows)
    return any(_LIST_OF_OBJECTS.match(text) for text in cells)


def message_rows(path: Path, header: Sequence[str], rows: Lines, column: int) -> dict[str, Conversation]:
    """Return the conversation of each row that has one, with the tools of any column of that name."""
    tools_column = column_among(header, ["tools"])
    conversations = {}
    for line, row in rows:
        if cell(row, column) in ("", "[]"):
            continue
        messages = _objects(cell(row, column))
        if not messages or not all("role" in message for message in messages):
            raise QuantkitError(
                f"{path}, line {line}: its {header[column]!r} is not a list of messages. "
                'Write each as {"role": "user", "content": "..."}.'
            )
        tools_text = "" if tools_column is None else cell(row, tools_column)
        tools = _objects(tools_text)
        if tools_text and tools is None:
            raise QuantkitError(f"{path}, line {line}: its 'tools' is not a list of objects. Write a schema for each.")
        conversations[f"line {line}"] = Conversation(messages, tools or None)
    return conversations


def _objects(text: str) -> list[dict[str, Any]] | None:
    """Parse a JSON list of objects, or return None if the text is anything else."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    is_list_of_objects = isinstance(parsed, list) and all(isinstance(entry, dict) for entry in parsed)
    return parsed if is_list_of_objects else None


def prompt_rows(header: Sequence[str], rows: Lines, column: int) -> dict[str, Conversation]:
    """Return each row's prompt as a user's message, and any completion as the assistant's answer."""
    completion_column = column_among(header, _COMPLETION_HEADINGS)
    conversations = {}
    for line, row in rows:
        completion = "" if completion_column is None else cell(row, completion_column)
        if cell(row, column):
            conversations[f"line {line}"] = Conversation.of(user=cell(row, column), assistant=completion)
    return conversations
