groups:
  - name: fanfold
    rules:
      - alert: FanfoldHasNoLeader
        expr: (sum(fanfold_leader) or vector(0)) < 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No orchestrator leads. Check the orchestrators and Redis.}
      - alert: FanfoldQueueIsStalled
        expr: sum by (queue) (fanfold_items_waiting) > 0 and sum by (queue) (max_over_time(fanfold_items_running[15m])) == 0 and sum by (queue) (increase(fanfold_item_wait_seconds_count[15m])) == 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Items wait for {{ $labels.queue }} and none starts. fanfold status says why."}
      - alert: FanfoldQueueIsDown
        expr: sum by (queue) (fanfold_queue_down) > 0 and sum by (queue) (fanfold_items_waiting) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.queue }} is down or refuses the account, and its items wait. fanfold status says which."}
      - alert: FanfoldItemsAreFailing
        expr: sum(rate(fanfold_items_total{outcome=~"failed|fell_back"}[10m])) / sum(rate(fanfold_items_total{outcome=~"succeeded|failed|fell_back"}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 5% of items fail or fall back. fanfold status lists the top errors.}
      - alert: FanfoldIsThrottled
        expr: sum by (queue) (rate(fanfold_items_total{outcome="throttled"}[10m])) / sum by (queue) (rate(fanfold_items_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.queue }} answers 429 to over 5% of calls. Set or lower its rpm and tpm."}
      - alert: FanfoldRunHasPaused
        expr: sum(increase(fanfold_runs_total{state="paused"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: A run has paused and waits for a person. fanfold runs shows which.}
