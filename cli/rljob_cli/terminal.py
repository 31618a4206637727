"""Prints messages for the user. Text from a file or a model is never interpreted as markup or control codes."""

from rich.console import Console
from rich.text import Text

from rljob_api.status import sanitize_text

out = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
err = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)


def echo(text: str, style: str = "") -> None:
    """Prints a message to standard output, in a Rich style."""
    out.print(Text(sanitize_text(text, 8000), style))


def notice(text: str) -> None:
    """Prints a note to standard error."""
    err.print(Text.assemble(("Note: ", "yellow"), sanitize_text(text)))


def error(title: str, text: str) -> None:
    """Prints an error's title and its indented text to standard error."""
    err.print(Text(sanitize_text(title) + ":", "bold red"))
    err.print(Text("  " + sanitize_text(text, 4000).replace("\n", "\n  ")))


def format_reward(value: float | None) -> str:
    return " none" if value is None else f"{value:.3f}"


def format_step_figure(reward: float | None, loss: float | None) -> str:
    """Formats a step's reward with its name, or else the loss that a job without rewards reports."""
    return f"loss {loss:.3f}" if reward is None and loss is not None else f"reward {format_reward(reward)}"
