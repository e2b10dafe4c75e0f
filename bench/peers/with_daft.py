"""Daft on its defaults. Run as `with_daft.py URL COUNT`, it asks once for each row and prints its seconds."""

import sys
import time

import daft
from daft.functions import prompt

texts = [f"{index:0200}" for index in range(int(sys.argv[2]))]
daft.set_provider("openai", base_url=sys.argv[1], api_key="unused")
began = time.perf_counter()
answer = prompt(daft.col("text"), model="gpt-4o-mini", use_chat_completions=True)
table = daft.from_pydict({"text": texts}).with_column("answer", answer).to_pydict()
print(time.perf_counter() - began)
assert table["answer"] == table["text"] and sorted(table["text"]) == texts
