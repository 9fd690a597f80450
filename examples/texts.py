"""Two real texts that come with Python, under the Python Software Foundation's licence."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch


def english():
    """The prose of the language reference, as `help()` shows it."""
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z].*\w \w", p))


def python():
    """The start of each module of the standard library, less its docstrings and comments."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    source = "".join(file.read_text("utf-8")[:8000] for file in files)
    return re.sub(r"\s*\n", "\n", re.sub(r'(?s)""".*?"""|#[^\n]*', "", source))


def train_and_test(tokens, length):
    """Cut tokens into rows, and hold out every tenth run of 32 rows."""
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    held_out = torch.arange(len(rows)) // 32 % 10 == 0
    return rows[~held_out], rows[held_out]
