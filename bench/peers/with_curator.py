"""Curator on its defaults. Run as `with_curator.py URL COUNT`, it asks once for each row and prints its seconds."""

import sys
import time
from typing import Any

from bespokelabs import curator


class Echo(curator.LLM):  # type: ignore[misc]
    def prompt(self, input: dict[str, Any]) -> str:
        return str(input["text"])

    def parse(self, input: dict[str, Any], response: str) -> dict[str, Any]:
        return {"answer": response}


texts = [f"{index:0200}" for index in range(int(sys.argv[2]))]
echo = Echo(model_name="gpt-4o-mini", backend="openai", backend_params={"base_url": sys.argv[1]})
began = time.perf_counter()
answers = list(echo([{"text": text} for text in texts]).dataset["answer"])
print(time.perf_counter() - began)
assert answers == texts
