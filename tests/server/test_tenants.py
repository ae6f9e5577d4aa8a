"""A tenant's key sees and calls only its own names."""

import pytest
from helpers import user
from serving import Server

pytestmark = pytest.mark.one_engine

ACME, GLOBEX, OPERATOR = ({"authorization": f"Bearer sk-{word}"} for word in ("one", "two", "own"))
ROUTES = ["chat/completions", "messages", "messages/count_tokens"]


@pytest.fixture
def config(path, tmp_path):
    (tmp_path / "server.toml").write_text(
        f"[defaults]\nmodel = '{path}'\n"
        "[models.acme]\napi_key = 'sk-one'\n[models.acme2]\napi_key = 'sk-one'\n"
        "[models.globex]\napi_key_env = 'ITS_KEY'\n[models.common]\n"
    )
    return "--config", tmp_path / "server.toml"


def names(server, headers):
    listed, health = (server.http.get(route, headers=headers).json() for route in ("/v1/models", "/health"))
    assert [each["id"] for each in listed.get("data", ())] == list(health.get("models", ()))
    assert [each["name"] for each in listed.get("models", ())] == list(health.get("models", ()))
    return list(health.get("models", ()))


def test_no_route_shows_or_serves_another_tenants_name_cache_or_responses(config):
    with Server(*config, "--api-key", "sk-own", env={"ITS_KEY": "sk-two"}) as server:
        seen = []

        def call(route, headers, method="POST", **body):
            response = server.http.request(method, f"/v1/{route}", json=body or None, headers=headers)
            seen.extend([response.text] * (headers is GLOBEX and body.get("model") != "acme"))
            return response

        found = [names(server, each) for each in (ACME, GLOBEX, OPERATOR, {})]
        assert found == [["acme", "acme2"], ["globex"], ["acme", "acme2", "globex", "common"], []]
        for route in ROUTES:
            taken, absent = (
                call(route, GLOBEX, model=name, messages=user("a"), max_tokens=1) for name in ("acme", "none")
            )
            assert (taken.status_code, taken.text) == (404, absent.text.replace("none", "acme"))
        assert server.http.get("/v1/models/acme", headers=GLOBEX).status_code == 404
        assert [server.http.get("/metrics", headers=each).status_code for each in (ACME, OPERATOR)] == [
            403,
            200,
        ]

        asked = {"input": "a secret " * 20, "max_output_tokens": 1}
        made = call("responses", ACME, model="acme", **asked).json()
        assert (
            call("responses", GLOBEX, **asked).json()["usage"]["input_tokens_details"]["cached_tokens"] == 0
        )
        for method, route in [("GET", ""), ("GET", "/input_items"), ("DELETE", "")]:
            route = f"responses/{made['id']}{route}"
            if method == "DELETE":
                assert (
                    call("responses", GLOBEX, input="b", previous_response_id=made["id"]).status_code == 400
                )
                assert call("responses", GLOBEX, input=[{"id": made["output"][0]["id"]}]).status_code == 404
            assert [call(route, each, method).status_code for each in (GLOBEX, ACME)] == [404, 200]

        endless = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "n": 128, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=endless, headers=GLOBEX) as response:
            server.children[0].kill()  # the names share it
            seen.append(response.read().decode()[-999:])
        assert "died" in seen[-1] and "acme" not in "".join(seen) and "sk-" not in server.log


def test_without_a_key_of_the_servers_own_only_the_other_names_are_open(config):
    with Server(*config, env={"ITS_KEY": "sk-two"}) as server:
        assert [names(server, each) for each in (GLOBEX, OPERATOR, {})] == [
            ["globex"],
            ["common"],
            ["common"],
        ]
        assert server.http.get("/metrics").status_code == 403
