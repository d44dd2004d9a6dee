"""Metrics, the OpenAPI document, and how things look in a notebook."""

import re
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import gpumuster as gm
from support.programs import ROOT
from support.values import counting


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([s.name.removeprefix("gpumuster_"), *s.labels.values()]): s.value for s in samples}


def test_metrics_follow_what_happens(cluster, group, http):
    table, before = group.put("table", counting(8, 2)), metrics(http)
    table[[7, 6, 0]]
    cluster.request(gpus=8, wait=600)
    with pytest.raises(gm.RankError):
        group.run(lambda: 1 / 0)
    after = metrics(http)
    documented = re.search(r"`failures_total` \| `cause` \|(.*)", (ROOT / "docs" / "rest.md").read_text())[1]
    counters = [f"failures_total {cause}" for cause in re.findall(r"`(\w+)`", documented)]
    assert sorted(counters) == sorted(name for name in before if name.startswith("failures_total"))
    assert {"rows_served_total shared nodes/1", "rows_served_total shared ranks/3"} <= before.keys()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (after["gpus held"], after["gpus free"], after["queue_length"]) == (4, 4, 1)
    assert (grown["rows_served_total shared nodes/1"], grown["bytes_served_total shared nodes/1"]) == (2, 32)
    assert (grown["failures_total raised"], grown["request_seconds_count POST create_group 202"]) == (1, 1)
    assert min(after["queue_oldest_seconds"], after["queue_wait_seconds_count"], after["group_start_seconds_count"]) > 0


def test_every_route_has_a_summary_error_replies_and_an_example_that_works(cluster, http, tmp_path):
    from gpumuster_service.api.openapi import EXAMPLES

    paths = http.get("/openapi.json").json()["paths"]
    routes = {about["operationId"]: (method, path, about) for path in paths for method, about in paths[path].items()}
    assert routes.keys() == EXAMPLES.keys()
    for name in EXAMPLES:
        method, path, about = routes[name]
        assert about["summary"]
        assert about["description"]
        assert path == "/healthz" or "example" in about["responses"]["401"]["content"]["application/problem+json"]
        values = {parameter["name"]: parameter.get("example") for parameter in about.get("parameters", ())}
        body = about.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
        if name == "list_objects":
            cluster.find("g").share("notes", list)
        body = {"path": str(tmp_path)} if name == "save_tensor" else body
        reply = http.request(method, path.format(**values), json=body, params={"follow": False})
        if name in ("forget_node", "fetch_reply"):  # These need a lost node and a long request, as in their own tests.
            assert reply.status_code == {"forget_node": 409, "fetch_reply": 410}[name]
            continue
        assert reply.is_success, reply.text
        for content in about["responses"][str(reply.status_code)].get("content", {}).values():
            if isinstance(content.get("example"), dict):
                assert content["example"].keys() == reply.json().keys(), name


def test_notebooks_get_tables_in_which_names_stay_text(cluster, group):
    def cells(thing):
        return [re.findall(r"<t[hd] [^>]*>([^<]*)", row) for row in thing._repr_html_().split("<tr>")[1:]]

    topology = cluster.topology()
    assert (len(cells(topology)), cells(topology)[3][-1]) == (9, "group shared")
    assert cells(group)[4][4] == "5"
    assert cells(group.put("table", counting(6)))[4] == ["3", "1", "5", "6", "1"]
    assert cells(gm.Topology((replace(topology.nodes[0], host="<b>"),)))[1][1] == "&lt;b&gt;"
