"""The routes of release 0.1.0 are still served."""

import pytest

GETS = ["/", "/health", "/metrics", "/v1/models", "/playground/options"]
POSTS = ["/v1/completions", "/v1/chat/completions", "/generate", "/playground/run", "/stop_profile"]


@pytest.mark.parametrize("route", GETS)
def test_a_page_answers(server, route):
    assert server.http.get(route).status_code == 200


@pytest.mark.parametrize("route", [*POSTS, "/start_profile"])
def test_a_route_takes_a_post(server, route):
    assert server.http.get(route).status_code == 405
    if route in POSTS:
        assert server.http.post(route, json={}).status_code not in (404, 405)
