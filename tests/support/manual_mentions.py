"""Finds commands, links and fields that a page of the manual mentions but that do not exist.

Each check takes a page, and returns or yields the mistakes found.
"""

import contextlib
import io
import re
import shlex
from urllib.parse import unquote, urlsplit

import typer

from rljob_api import crd
from rljob_cli import yaml_text
from rljob_cli.app import app
from tests.support.manual import ROOT, Page

SCHEMA = crd.custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
COMMAND = typer.main.get_command(app)


def field(path):
    """Returns the CRD's schema for a path such as spec.environments[0].name, or None if there is no such field."""
    node = SCHEMA
    for name in re.findall(r"\[\d*\]|[^.\[]+", path):
        if node.get("x-kubernetes-preserve-unknown-fields") or "additionalProperties" in node:
            return {}
        inner = node.get("items", node)
        node = node.get("items") if name.startswith("[") else inner.get("properties", {}).get(name)
        if node is None:
            return None
    return node


def names_in(path):
    """Returns the names of the fields of the object at `path`."""
    node = field(path)
    return node.get("items", node)["properties"].keys()


def invocations(page, program):
    """Yields the arguments of each invocation of `program` in the page's shell blocks."""
    lines = (line for block in page.blocks("sh") for line in block.replace("\\\n", " ").splitlines())
    for line in (line for line in lines if program in line):
        lexer = shlex.shlex(re.sub(r"\s\d?>>?(&\d|\s*\S+)", "", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if set(word) <= set(lexer.punctuation_chars):
                commands.append([])
            elif commands[-1] or not re.match(r"\w+=|(kubectl|sudo|time|watch|\$)$", word):
                commands[-1].append(word)
        yield from (words[1:] for words in commands if words and re.fullmatch(rf"(.*/)?(kubectl-)?{program}", words[0]))


def wrong_commands(page):
    """Checks that the CLI can parse each rljob command in the shell blocks."""
    for arguments in invocations(page, "rljob"):
        command = COMMAND
        rest = arguments
        while rest and rest[0] in getattr(command, "commands", ()):
            command = command.commands[rest[0]]
            rest = rest[1:]
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(typer.Exit):  # --help and --version
                command.make_context("rljob", list(rest))
                if hasattr(command, "commands"):
                    yield f"rljob {shlex.join(arguments)}: there is no such command"
        except Exception as error:  # Typer does not export the class of its usage errors.
            yield f"rljob {shlex.join(arguments)}: {error}"


def wrong_inline_commands(page):
    """Checks the names and options of rljob commands in inline code, where arguments may be left out."""
    for text, _ in page.spans:
        match = re.match(r"(?:kubectl )?rljob ([a-z][a-z-]*)(.*)", text)
        if not match:
            continue
        command = COMMAND.commands.get(match[1])
        if not command:
            yield f"{text}: there is no such command"
            continue
        known_options = {"--help"}
        for parameter in command.params:
            known_options.update(parameter.opts, parameter.secondary_opts)
        for option in re.findall(r"(?<=[\s\[|])--?[a-z][a-z-]*", match[2]):
            if option not in known_options:
                yield f"{text}: there is no option {option}"


def unknown_targets(page):
    """Checks that the Makefile has each target that the page mentions."""
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    inline = [shlex.split(text)[1:] for text, _ in page.spans if text.startswith("make ")]
    words = (word for arguments in (*inline, *invocations(page, "make")) for word in arguments)
    return [f"make has no target {word}" for word in words if not re.match(r"-|\w+=", word) and word not in targets]


def broken_links(page):
    for link in page.links:
        address = urlsplit(link)
        if address.scheme:
            continue
        target = page.path.parent / unquote(address.path) if address.path else page.path
        if address.path and not target.exists():
            yield f"{link}: there is no such file"
        elif address.fragment and address.fragment not in (Page.read(target) if address.path else page).anchors:
            yield f"{link}: there is no such heading"


def unknown_fields(page):
    """Checks paths that start at `spec` or `status`, or at a field of the spec, such as `model.lora`."""
    # These columns hold other projects' settings, and paths that are relative to the status.
    rljob_spans = [text for text, column in page.spans if column not in ("verl", "ROLL", "TRL", "Field")]
    path = r"(?:\.[A-Za-z]\w*|\[\d*\])+"
    texts = "\n".join([*(text for text, _ in page.spans), *page.blocks("sh")])
    paths = re.findall(rf"(?<![\w/-])(?<!\w\.)(?:spec|status){path}", texts)
    spec_fields = "|".join(names_in("spec"))
    for text in rljob_spans:
        if match := re.match(rf"(?:{spec_fields}){path}", text):
            paths.append(f"spec.{match[0]}")
    is_file = re.compile(r"\.(json|jsonl|md|py|yaml|gz|safetensors)$").search
    return [
        f"there is no field {candidate}" for candidate in paths if field(candidate) is None and not is_file(candidate)
    ]


def unknown_counterparts(page):
    """Checks that all code in a table column headed RLJob is a field of the spec, optionally with a valid value."""
    for text in (text for text, column in page.spans if column == "RLJob"):
        path, _, value = text.partition(": ")
        nodes = (field(start + path) for start in ("spec.", "spec.algorithm.", "spec.environments."))
        node = next((candidate for candidate in nodes if candidate is not None), None)
        if node is None:
            yield f"there is no field {path}"
        elif value and not matches_schema(yaml_text.load_documents(value)[0], node):
            yield f"{path} cannot be {value}"


def unknown_in_notes(page):
    """Checks the Note column of a page that has an RLJob column.

    There, code that is in camelCase or contains a dot must be an RLJob field or value. A path may omit its start.
    """
    columns = {column for _, column in page.spans}
    notes = [text for text, column in page.spans if column == "Note" and "RLJob" in columns]
    known_names = list(paths_and_values(field("spec")))
    rljob_names = (text for text in notes if re.fullmatch(r"[a-z]+[A-Z.][\w.]*", text))
    return [
        f"there is no field or value {text}"
        for text in rljob_names
        if not any(name.endswith(f".{text}") for name in known_names)
    ]


def paths_and_values(node, path=""):
    """Yields the path of every field under a schema node, and every enum value with a leading dot."""
    yield from (path, *(f".{value}" for value in node.get("enum", ())))
    for name, child in node.get("items", node).get("properties", {}).items():
        yield from paths_and_values(child, f"{path}.{name}")


def matches_schema(value, schema):
    """Returns whether the value has the schema's type, and is among its enum values if it has any."""
    kinds = {"boolean": [bool], "integer": [int], "number": [int, float], "string": [str], "object": [dict]}
    return type(value) in kinds[schema["type"]] and value in schema.get("enum", [value])
