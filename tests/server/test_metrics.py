"""The /metrics route."""

from prometheus_client.parser import text_string_to_metric_families

from tests.utils.http_server import GREEDY_REQUEST, post_json


def read_metrics(http):
    """Return each value under the key (metric name, *label values)."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
    }


def test_metrics_count_tokens_and_responses(http):
    initial_values = read_metrics(http)
    token_count = len(post_json(http, "/generate", **GREEDY_REQUEST)["output_ids"])
    assert http.get("/unknown").status_code == 404

    increments = {
        key: value - initial_values.get(key, 0) for key, value in read_metrics(http).items()
    }
    assert increments["rollout_generated_tokens_total",] == token_count
    assert increments["rollout_http_seconds_count", "/generate", "200"] == 1
    assert increments["rollout_http_seconds_count", "other", "404"] == 1
