"""The GBNF that llamapy.llama_cpp writes, read by the grammar sampler of llamapy."""

import json

import jsonschema
import pytest

from llamapy._grammar import gbnf
from llamapy.llama_cpp import llama_grammar
from llamapy.llama_cpp.llama_grammar import LlamaGrammar, SchemaConverter, json_schema_to_gbnf

pytestmark = pytest.mark.one_engine

VALUES = [
    *(None, True, 0, -12, 1.5, "", "ab", "abcd", "a-12", 'q"\\', "é", "2024-02-03", "2024-02-03T04:05:06Z"),
    *([], [1], [1, 2], [1, 2, 3], [1, "ab"], {}, {"a": 1}, {"b": "ab"}, {"c": True}, {"a": 1, "b": "ab"}),
    *({"a": 1, "c": True}, {"a": 1, "b": "ab", "c": True}, {"a": "ab"}, {"z": 1}, {"next": {"next": None}}),
]
THREE = {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"type": "boolean"}}
CLOSED = {"type": "object", "additionalProperties": False}
SCHEMAS = [
    {},
    *({"type": kind} for kind in ("null", "boolean", "integer", "number", "string", "array", "object")),
    {"type": ["integer", "null"]},
    {"enum": ['q"\\', "é", 0, None]},
    {"const": [1]},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "minLength": 1, "maxLength": 2}]},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "date-time"},
    *(
        {"type": "string", "pattern": each}
        for each in (r"^\w-\d{1,2}$", r"^(?:ab|cd)+$", r'^.["x]\\$', "^[^a-z]*$")
    ),
    {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
    {"type": "array", "maxItems": 1},
    {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], "minItems": 2, "maxItems": 2},
    CLOSED | {"properties": THREE},
    CLOSED | {"properties": THREE, "required": ["a"]},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"allOf": [CLOSED | {"properties": THREE}, {"required": ["a", "b"]}]},
    CLOSED | {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]},
    {"$defs": {"string": {"type": "integer"}}, "type": "array", "items": {"$ref": "#/$defs/string"}},
]


@pytest.fixture
def accepts(model):
    def check(source, text):
        vocab = model._encoder.vocab
        grammar = model._encoder.lexicon.compile(
            f"start: reply\n{gbnf.to_lark(source, vocab.find, vocab.eog)}"
        )
        matcher, tokens = grammar.start()._matcher, model.tokenize(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return check


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_a_schemas_grammar_takes_the_values_that_are_valid(accepts, schema):
    source = json_schema_to_gbnf(json.dumps(schema))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    taken = [each for each in VALUES if accepts(source, json.dumps(each, ensure_ascii=False))]
    assert taken == list(filter(validator.is_valid, VALUES)) != []
    assert LlamaGrammar.from_json_schema(json.dumps(schema))._grammar == source


def test_the_order_of_properties(accepts):
    source = json_schema_to_gbnf(json.dumps({"properties": THREE, "required": list(THREE)}), ["c"])
    assert accepts(source, '{"c": true, "a": 1, "b": ""}') and not accepts(
        source, '{"a": 1, "b": "", "c": true}'
    )


def test_a_converter_joins_the_rules_of_several_schemas(accepts):
    converter = SchemaConverter(prop_order={}, allow_fetch=False, dotall=True, raw_pattern=True)
    word = converter.visit({"pattern": '^".+$'}, "a word")
    count = converter.visit(converter.resolve_refs({"$ref": "#/n", "n": {"type": "integer"}}, ""), "number")
    source = f"root ::= {count} {converter.not_literal('ab')} {word}\n{converter.format_grammar()}"
    assert [accepts(source, each) for each in ('1ac"\n', '1x"y', '1ab"y')] == [True, True, False]


@pytest.mark.parametrize(
    "schema", [{"$ref": "https://example.org/a"}, {"$ref": "#/a"}, {"pattern": "^(?=a)$"}]
)
def test_what_cannot_be_converted_is_named(schema):
    with pytest.raises(ValueError, match=next(iter(schema)).removeprefix("$")):
        json_schema_to_gbnf(json.dumps(schema))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("JSON", '{"a": [1.5e3, null, "\\u00e9"]}', "[1]"),
        ("JSON_ARR", '[\n{"a": 1},\n2]', "[1]"),
        ("LIST", "- a\n- b c\n", "a\n"),
        ("ARITHMETIC", "(a+2)*3 = x1\n", "1 + = 2\n"),
        ("CHESS", "1. e4 Nf6\n2. exd5 O-O+\n", "1. e9 e5\n"),
        ("JAPANESE", "こんにちは 世界", "hello"),
        ("C", "int f(int x){if(x<2){return 1;}return x*f(x-1);}", "int f({}"),
    ],
)
def test_a_ready_made_grammar(accepts, name, good, bad, tmp_path):
    (tmp_path / "a.gbnf").write_text(getattr(llama_grammar, f"{name}_GBNF"), "utf-8-sig")
    source = LlamaGrammar.from_file(tmp_path / "a.gbnf")._grammar
    assert accepts(source, good) and not accepts(source, bad)
