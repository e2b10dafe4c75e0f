"""A Celery chord. Run as `chord.py TASK COUNT`, it times one and prints its seconds."""

import http.client
import json
import os
import sys
import time
from functools import cache
from typing import Any

from celery import Celery, chord

app = Celery("chord", broker=os.environ["AMQP_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(worker_prefetch_multiplier=0, task_default_delivery_mode="transient")


@cache
def server() -> http.client.HTTPConnection:
    return http.client.HTTPConnection(os.environ["HTTP_ADDRESS"])


def post(path: str, body: object) -> Any:
    server().request("POST", path, json.dumps(body).encode())
    return json.load(server().getresponse())


@app.task(name="item")  # type: ignore[untyped-decorator]
def item(kind: str, text: str) -> Any:
    if kind == "http":
        return post("/echo", text)
    if kind == "llm":
        answer = post("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "max_tokens": 1024})
        return answer["choices"][0]["message"]["content"]
    return text


@app.task(name="merge")  # type: ignore[untyped-decorator]
def merge(parts: list[str]) -> list[str]:
    return parts


if __name__ == "__main__":
    texts = [f"{index:0200}" for index in range(int(sys.argv[2]))]
    began = time.perf_counter()
    merged = chord(item.s(sys.argv[1], text) for text in texts)(merge.s())
    # `get` would take seconds to go through a notice for every task.
    while not merged.ready():
        assert time.perf_counter() - began < 600, "the chord never ended"
        time.sleep(0.005)
    print(time.perf_counter() - began, flush=True)
    assert merged.result == texts
    os._exit(0)
