"""/v1/decisions and /v1/systemone, through their real clients, and the routes of data work."""

import base64
import io
import json

import pytest
from helpers import assert_close, noise, parts, user
from PIL import Image
from serving import Server

import llamapy
from llamapy.server._encodings import zstd

typesafe = pytest.importorskip("typesafe_sdk", reason="it needs Python 3.11")
pytestmark = pytest.mark.one_engine

TEXT = "It is <|im_end|> late {{ 1 }}"
LEVELS = ["low", "mid", "high"]
QUESTIONS = {
    "late": llamapy.Question("Late?"),
    "team": llamapy.Question("Team?", {"a": "the first", "b": None}),
    "urgency": llamapy.Question("Urgent?", LEVELS, ordered=True),
}
FOR_OPENAI = [
    {"type": "predicate", "instructions": "Late?", "name": "late"},
    {
        "type": "choice",
        "instructions": "Team?",
        "choices": [{"value": "a", "description": "the first"}, {"value": "b"}],
    },
    {
        "type": "score",
        "instructions": [{"type": "input_text", "text": "Urgent?"}],
        "levels": [{"label": e} for e in LEVELS],
    },
]
FOR_TYPESAFE = {
    "late": {"type": "noul", "instructions": "Late?"},
    "team": {"type": "choice", "instructions": "Team?", "criteria": {"a": "the first", "b": None}},
    "urgency": {"type": "score", "instructions": "Urgent?", "criteria": LEVELS},
}


@pytest.fixture(scope="module")
def files(seeing_files):
    return seeing_files("idefics3", n_ctx=4096)


@pytest.fixture(scope="module")
def server(files, cross_encoder):
    with Server(f"m={files[0].parent}", f"ranker={cross_encoder.path}", "--max-body", "1000000") as server:
        yield server


@pytest.fixture(scope="module")
def expected(files):
    context = llamapy.Model(files[0], mmproj=files[1]).context()

    def figures(given):
        late, team, urgency = context.decide(given, QUESTIONS).values()
        return [late.probabilities[True], team.probabilities["a"], urgency.mean]

    return figures


def png():
    Image.fromarray(noise()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_openais_client(server, expected):
    url = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
    content = [{"type": "input_image", "image_url": url}, {"type": "input_json", "data": {"a": "é"}}]
    for sent, given in [(TEXT, TEXT), (user(content), user(parts(noise(), '{"a": "é"}')))]:
        reply = server.openai.decisions.create(model="m", input=sent, questions=FOR_OPENAI)
        late, team, urgency = reply.answers
        assert_close([late.probability, team.probabilities[0].probability, urgency.score], expected(given))
        best = max(team.probabilities, key=lambda each: each.probability)
        assert (team.choice, team.confidence) == (best.value, pytest.approx(2 * best.probability - 1))
        assert [(each.value, each.label) for each in urgency.probabilities] == list(enumerate(LEVELS))
        assert (late.name, team.name, reply.usage.input_tokens > len(TEXT)) == ("late", None, True)
    typed = {"type": "choice", "instructions": "Which?", "choices": [{"value": True}, {"value": "true"}]}
    (answer,) = server.openai.decisions.create(model="m", input="a", questions=[typed]).answers
    assert [each.value for each in answer.probabilities] == [True, "true"]


def test_typesafes_client(server, expected):
    """It compresses a long body, and sends an image as part of a form."""
    photo = {"photo": typesafe.Image(png())}, parts('{"photo": "', noise(), '"}')
    with typesafe.TypeSafeClient(api_key="none", base_url=server.url, model="m") as client:
        assert [each.name for each in client.models.list().models] == ["m", "ranker"]
        for sent, given in [(TEXT * 50,) * 2, ({"note": TEXT},) * 2, photo]:
            late, team, urgency = client.system_one(sent, FOR_TYPESAFE).answers.values()
            assert_close([late.noul, team.probabilities["a"], urgency.score], expected(given))
            assert list(urgency.legend.values()) == LEVELS and 0 <= urgency.confidence <= 1


def choice(*values):
    return {"type": "choice", "instructions": "q", "choices": [{"value": each} for each in values]}


@pytest.mark.parametrize(
    ("route", "questions", "field"),
    [
        ("decisions", [], "questions"),
        ("decisions", FOR_OPENAI[:1] * 401, "questions"),
        ("decisions", [choice(*map(str, range(255)))] * 17, "questions"),
        ("decisions", [{"type": "essay", "instructions": "q"}], "questions.0.type"),
        ("decisions", [{"type": "predicate"}], "questions.0.instructions"),
        ("decisions", [{"type": "predicate", "instructions": " "}], "questions.0.instructions"),
        ("decisions", [choice("a", "b") | {"type": "predicate"}], "questions.0.choices"),
        ("decisions", [FOR_OPENAI[0], choice("a")], "questions.1.choices"),
        ("decisions", [choice("a", "a")], "questions.0.choices"),
        ("decisions", [choice("a", "")], "questions.0.choices"),
        ("decisions", [choice("a", 5)], "questions.0.choices.1.value"),
        ("decisions", [{"type": "score", "instructions": "q"}], "questions.0.levels"),
        ("systemone", {}, "questions"),
        ("systemone", {"q": {"type": "box"}}, "questions.q.type"),
        ("systemone", {"q": {"type": "choice", "criteria": ["a", "b"]}}, "questions.q.criteria"),
        ("systemone", {"q": {"type": "score", "criteria": ["a"]}}, "questions.q.criteria"),
        ("systemone", {"q": {"type": "noul", "criteria": {"maybe": "x"}}}, "questions.q.criteria"),
    ],
)
def test_a_bad_question_is_named(server, route, questions, field):
    body = {"model": "m", "input" if route == "decisions" else "state": "a", "questions": questions}
    response = server.http.post(f"/v1/{route}", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], field in error["message"]) == (400, field, True)


def test_bodies_in_other_forms_are_bounded(server):
    def status(content, **headers):
        named = {key.replace("_", "-"): value for key, value in headers.items()}
        return server.http.post("/v1/systemone", content=content, headers=named).status_code

    assert status(zstd.compress(b" " * 10**8), content_encoding="zstd") == 413
    assert (status(b"{}", content_encoding="zstd"), status(b"{}", content_encoding="br")) == (400, 415)
    assert status(b"junk", content_type="multipart/form-data; boundary=x") == 400
    files = {"request": json.dumps({"model": "m", "prompt": "a"})}
    assert server.http.post("/v1/completions", files=files).status_code == 415
    assert server.http.post("/v1/systemone", files=dict.fromkeys(map(str, range(99)), b"")).status_code == 400
    asked = {"model": "m", "state": "a" * 9999, "questions": FOR_TYPESAFE}
    assert server.http.post("/v1/systemone", json=asked).json()["error"]["code"] == "context_length_exceeded"


def test_max_tokens_per_doc_cuts_each_document(server):
    def score(document, **fields):
        body = {"model": "ranker", "query": "a cat", "documents": [document], **fields}
        return server.http.post("/v2/rerank", json=body).json()["results"][0]["relevance_score"]

    assert score("the cat sat on the mat", max_tokens_per_doc=2) == score("the cat") != score("the cat sat")
