"""A Fanfold handler that answers with its input."""

import json
import sys

for line in sys.stdin:
    item = json.loads(line)
    print(json.dumps({"id": item["id"], "output": item["input"]}), flush=True)
