"""A handler: one JSON line in for each item, and one out. Logs go to standard error."""

import json
import sys

for line in sys.stdin:
    item = json.loads(line)
    words: list[str] = item["input"].split()
    print(json.dumps({"id": item["id"], "output": len(words)}), flush=True)
