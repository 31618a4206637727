"""Finds the commands, links and fields that a page of the manual names and the product lacks."""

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
    """The schema of a path such as spec.environments[0].name, or None."""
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
    node = field(path)
    return node.get("items", node)["properties"].keys()


def invocations(page, program):
    """The arguments of each command in a shell block that runs the program."""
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
    for arguments in invocations(page, "rljob"):
        command, rest = COMMAND, arguments
        while rest and rest[0] in getattr(command, "commands", ()):
            command, rest = command.commands[rest[0]], rest[1:]
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(typer.Exit):  # --help and --version
                command.make_context("rljob", list(rest))
                if hasattr(command, "commands"):
                    yield f"rljob {shlex.join(arguments)}: there is no such command"
        except Exception as error:  # Typer does not export the class of its usage errors.
            yield f"rljob {shlex.join(arguments)}: {error}"


def wrong_inline_commands(page):
    """In a sentence or a heading a command may lack its arguments, so only its name and options are checked."""
    for text, _ in page.spans:
        if found := re.match(r"(?:kubectl )?rljob ([a-z][a-z-]*)(.*)", text):
            if not (command := COMMAND.commands.get(found[1])):
                yield f"{text}: there is no such command"
                continue
            known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
            given = re.findall(r"(?<=[\s\[|])--?[a-z][a-z-]*", found[2])
            yield from (f"{text}: there is no option {each}" for each in given if each not in known)


def unknown_targets(page):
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
    """Paths from `spec` or `status`, and those from a field of the spec, such as `model.lora`."""
    # In these columns are other projects' settings, and paths from the status.
    own = [text for text, column in page.spans if column not in ("verl", "ROLL", "TRL", "Field")]
    path = r"(?:\.[A-Za-z]\w*|\[\d*\])+"
    texts = "\n".join([*(text for text, _ in page.spans), *page.blocks("sh")])
    paths = re.findall(rf"(?<![\w/-])(?<!\w\.)(?:spec|status){path}", texts)
    paths += [
        f"spec.{found[0]}" for text in own if (found := re.match(rf"(?:{'|'.join(names_in('spec'))}){path}", text))
    ]
    is_file = re.compile(r"\.(json|jsonl|md|py|yaml|gz|safetensors)$").search
    return [f"there is no field {each}" for each in paths if field(each) is None and not is_file(each)]


def unknown_counterparts(page):
    """In a column headed RLJob, all code is a field, perhaps with a value."""
    for text in (text for text, column in page.spans if column == "RLJob"):
        path, _, value = text.partition(": ")
        nodes = (field(start + path) for start in ("spec.", "spec.algorithm.", "spec.environments."))
        if (node := next((each for each in nodes if each is not None), None)) is None:
            yield f"there is no field {path}"
        elif value and not fits(yaml_text.load_documents(value)[0], node):
            yield f"{path} cannot be {value}"


def unknown_in_notes(page):
    """Beside that column, only our fields and values are in camelCase or have a dot. A path may lack its start."""
    columns = {column for _, column in page.spans}
    notes = [text for text, column in page.spans if column == "Note" and "RLJob" in columns]
    known = list(words_in(field("spec")))
    ours = (text for text in notes if re.fullmatch(r"[a-z]+[A-Z.][\w.]*", text))
    return [f"there is no field or value {text}" for text in ours if not any(w.endswith(f".{text}") for w in known)]


def words_in(node, path=""):
    yield from (path, *(f".{value}" for value in node.get("enum", ())))
    for name, child in node.get("items", node).get("properties", {}).items():
        yield from words_in(child, f"{path}.{name}")


def fits(value, schema):
    kinds = {"boolean": [bool], "integer": [int], "number": [int, float], "string": [str], "object": [dict]}
    return type(value) in kinds[schema["type"]] and value in schema.get("enum", [value])
