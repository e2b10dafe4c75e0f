groups:
  - name: fanfold
    rules:
      - alert: FanfoldHasNoLeader
        # A fleet whose orchestrators are all gone has no series, so those of the last day are looked for.
        expr: (sum by (namespace) (fanfold_leader) or 0 * sum by (namespace) (max_over_time(fanfold_leader[1d])) or 0 * absent(max_over_time(fanfold_leader[1d]))) < 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No orchestrator leads. Check the orchestrators and Redis.}
      - alert: FanfoldQueueIsStalled
        expr: sum by (namespace, queue) (fanfold_items_waiting) > 0 and sum by (namespace, queue) (max_over_time(fanfold_items_running[15m])) == 0 and sum by (namespace, queue) (increase(fanfold_item_wait_seconds_count[15m])) == 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Items wait for {{ $labels.queue }} and none starts. fanfold status says why."}
      - alert: FanfoldQueueIsDown
        expr: sum by (namespace, queue) (fanfold_queue_down) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.queue }} is down or refuses the account, and no call to it has succeeded since."}
      - alert: FanfoldItemsAreFailing
        expr: sum by (namespace) (rate(fanfold_items_total{outcome=~"failed|fell_back"}[10m])) / sum by (namespace) (rate(fanfold_items_total{outcome=~"succeeded|failed|fell_back"}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 5% of items fail or fall back. fanfold status lists the top errors.}
      - alert: FanfoldIsThrottled
        expr: sum by (namespace, queue) (rate(fanfold_items_total{outcome="throttled"}[10m])) / sum by (namespace, queue) (rate(fanfold_items_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.queue }} answers 429 to over 5% of calls. Set or lower its rpm and tpm."}
      - alert: FanfoldRunHasPaused
        expr: sum by (namespace) (fanfold_runs_paused) > 0
        labels: {severity: warning}
        annotations: {summary: A run has paused and waits for a person. fanfold runs shows which.}
      - alert: FanfoldRedisIsNearlyFull
        expr: sum by (namespace) (fanfold_redis_memory_ratio) > 0.7
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis is near its maxmemory, where runs wait and new ones are refused. Delete runs or raise it."}
