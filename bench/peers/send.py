"""LangGraph's `Send` with its SQLite checkpointer. Run as `send.py COUNT`, it times one graph and prints its seconds."""

import operator
import sys
import tempfile
import time
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send


class State(TypedDict):
    texts: list[str]
    results: Annotated[list[str], operator.add]


def fan_out(state: State) -> list[Send]:
    return [Send("work", {"texts": [text]}) for text in state["texts"]]


def work(state: State) -> dict[str, list[str]]:
    return {"results": state["texts"]}


texts = [f"{index:0200}" for index in range(int(sys.argv[1]))]
with tempfile.TemporaryDirectory() as folder, SqliteSaver.from_conn_string(f"{folder}/runs.sqlite") as saver:
    graph = StateGraph(State).add_node("work", work).add_conditional_edges(START, fan_out).compile(checkpointer=saver)
    graph.invoke(State(texts=["warm"], results=[]), {"configurable": {"thread_id": "warm"}})
    began = time.perf_counter()
    merged = graph.invoke(State(texts=texts, results=[]), {"configurable": {"thread_id": "timed"}})["results"]
    print(time.perf_counter() - began)
assert merged == texts
