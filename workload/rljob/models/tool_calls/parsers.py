"""Adapts the tool-call parsers of vLLM, of transformers and of the user to one interface."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from transformers.utils.chat_parsing import parse_response

from rljob_api.base import Json

# Takes a reply without its leading thinking, and the tools' schemas. Returns the `name` and `arguments` of each call.
# For a malformed call it may raise any exception, or leave the call out.
Parser = Callable[[str, Sequence[Json]], Sequence[Json]]

# vLLM's name for the parser that follows the `response_template` in a model's tokenizer_config.json.
RESPONSE_TEMPLATE_PARSER = "hf"
HARMONY_PARSER = "openai"
# Several parsers may read one format. These are tried first, because models of that format are served with them.
USUAL_PARSERS = (
    "hermes",
    "qwen3_coder",
    "glm47",
    "gemma4",
    "mistral",
    HARMONY_PARSER,
    "llama3_json",
    "llama4_pythonic",
)
_LLAMA_CALL = r'(?=\{\s*"(?:name|type)")'
# Response templates for transformers' parser, which reads these two formats where vLLM's cannot run.
FORMATS_WITHOUT_VLLM: dict[str, Json] = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>"},
    "llama3_json": {"open_pattern": _LLAMA_CALL, "close_pattern": rf"(?<=\}})\s*;\s*{_LLAMA_CALL}"},
}


def has_vllm() -> bool:
    return find_spec("vllm") is not None


class ParserLibrary:
    """The named parsers that are available for one tokenizer."""

    def __init__(self, tokenizer: Any, template_args: Json) -> None:
        self._tokenizer = tokenizer
        self._template_args = template_args

    def names(self) -> Iterator[str]:
        """Yields the names, in order of preference."""
        if getattr(self._tokenizer, "response_template", None):
            yield RESPONSE_TEMPLATE_PARSER
        if not has_vllm():
            yield from FORMATS_WITHOUT_VLLM
            return
        _import_vllm()
        from vllm.tool_parsers import ToolParserManager

        yield from USUAL_PARSERS
        yield from sorted(set(ToolParserManager.list_registered()) - {*USUAL_PARSERS, RESPONSE_TEMPLATE_PARSER})

    def get(self, name: str) -> Parser:
        """Returns the parser with one of the `names`."""
        if name == RESPONSE_TEMPLATE_PARSER:
            return functools.partial(_parse_with_transformers, self._tokenizer.response_template)
        if name in FORMATS_WITHOUT_VLLM and not self._vllm_can_parse(name):
            field = FORMATS_WITHOUT_VLLM[name] | {"repeats": True, "content": "json"}
            template = {"start_anchor": "\0", "fields": {"tool_calls": field}}
            return functools.partial(_parse_with_transformers, template)
        # The class is loaded by the first call, since that fails for a parser which needs a missing package.
        return lambda text, tools: self._parse_with_vllm(_vllm_parser_class(name), name == HARMONY_PARSER, text, tools)

    def adapt(self, users_parser: Any) -> Parser:
        """Returns the parser for a user's function, which already is one, or for a subclass of vLLM's `ToolParser`."""
        if not hasattr(users_parser, "extract_tool_calls"):
            parser: Parser = users_parser
            return parser
        _import_vllm()
        from vllm.parser.abstract_parser import DelegatingParser

        parser_class = type("UsersParser", (DelegatingParser,), {"tool_parser_cls": users_parser})
        return functools.partial(self._parse_with_vllm, parser_class, False)

    def _vllm_can_parse(self, name: str) -> bool:
        """Returns whether vLLM is installed, and the tokenizer has the tokens that vLLM's parser needs."""
        if not has_vllm():
            return False
        try:
            _vllm_parser_class(name)(self._vllm_tokenizer)
        except RuntimeError:
            return False
        return True

    @functools.cached_property
    def _vllm_tokenizer(self) -> Any:
        """The tokenizer with its vocabulary cached, since every new parser asks for that."""
        from vllm.tokenizers.hf import get_cached_tokenizer

        return get_cached_tokenizer(self._tokenizer)

    def _parse_with_vllm(self, parser_class: Any, is_harmony: bool, text: str, tools: Sequence[Json]) -> list[Json]:
        """Parses a reply as vLLM's server does. Its parsers have state, so each reply gets a new one."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

        request = ChatCompletionRequest(messages=[], tools=list(tools), tool_choice="auto")
        parser = parser_class(self._vllm_tokenizer, request.tools, chat_template_kwargs=self._template_args)
        if is_harmony:
            tokens = get_encoding().encode(text, allowed_special="all")
        else:
            tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        _, _, calls = parser.parse(text, request, enable_auto_tools=True, model_output_token_ids=tokens)
        return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls or ()]


def _parse_with_transformers(template: Json, text: str, tools: Sequence[Json]) -> list[Json]:
    message = parse_response(text, template, prefix="", tools=list(tools))
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    return [
        {"name": function["name"], "arguments": function.get("arguments", function.get("parameters"))}
        for function in functions
    ]


@functools.cache
def _vllm_parser_class(name: str) -> Any:
    _import_vllm()
    from vllm.parser.parser_manager import ParserManager

    return ParserManager.get_parser(name, enable_auto_tools=True, is_harmony=name == HARMONY_PARSER)


@functools.cache
def _import_vllm() -> None:
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The import warns about parts of torch that parsers do not use.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # It also prints, which would corrupt `rljob check --json`.
            import vllm.parser.parser_manager  # noqa: F401
    finally:
        logging.disable(disabled_level)
    # These log a traceback for each malformed call, and a policy that is learning writes many.
    for package in ("vllm.tool_parsers", "vllm.parser"):
        logging.getLogger(package).setLevel(logging.CRITICAL)
