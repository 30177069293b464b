import pytest


@pytest.fixture
def search(open_session, client, kit):
    city = {"properties": {"postcode": {"description": "Zebra."}}}
    tools = [
        kit.tool("plan_trip", description="Plans a trip, and mentions the weather."),
        kit.tool("get_weather_now", description="Current conditions.", parameters=city),
        kit.tool("listOpenPRs", namespace="forge", namespace_description="Code review."),
        kit.tool("merge", namespace="forge", description="Fusionne la révision."),
        *(kit.tool(f"filler_{number}") for number in range(20)),
    ]
    session = open_session(dynamic_tools=[tool | {"exposure": "deferred"} for tool in tools])

    def search(query, **more):
        item = {"type": "tool_search_call", "call_id": "s", "execution": "client"}
        sent = kit.dispatch(session, {**item, "arguments": {"query": query, **more}})
        return client.answer(sent)["items"][0]

    return search


def names(item):
    return [tool["name"] for entry in item["tools"] for tool in entry.get("tools", [entry])]


def test_words_are_found_in_names_descriptions_and_parameters(search):
    assert names(search("weather")) == ["get_weather_now", "plan_trip"]
    assert names(search("PLANNING trips")) == ["plan_trip"]
    assert names(search("postcode")) == ["get_weather_now"]
    assert names(search("open")) == names(search("review")) == ["listOpenPRs"]
    assert names(search("revision")) == ["merge"]


def test_the_result_has_full_specs_grouped_by_namespace(search):
    item = search("forge")
    (group,) = item.pop("tools")
    fixed = {"status": "completed", "execution": "client"}
    assert item == {"type": "tool_search_output", "call_id": "s", **fixed}
    assert (group["type"], group["name"], len(group["tools"])) == ("namespace", "forge", 2)
    assert all(tool["defer_loading"] and tool["parameters"] for tool in group["tools"])


def test_the_limit(search):
    assert len(names(search("filler"))) == 8
    assert [len(names(search("filler", limit=n))) for n in (0, 3, 100, -1)] == [0, 3, 20, 0]


def test_a_query_is_only_words(search):
    for query in ("", "  ", "the a", "zebra", "exec_command", '"*^(', "\0"):
        assert names(search(query)) == []
    assert names(search('name:"postcode" NOT NEAR(* -x')) == ["get_weather_now"]
