rule_files: [alerts.yml]
tests:
  - name: a healthy fleet raises nothing
    interval: 1m
    input_series:
      - {series: fanfold_leader, values: 1x60}
      - {series: 'fanfold_items_waiting{queue="exec"}', values: 9x60}
      - {series: 'fanfold_items_running{queue="exec"}', values: 0x60}
      - {series: 'fanfold_item_wait_seconds_count{queue="exec"}', values: 0+100x60}
      - {series: 'fanfold_items_total{queue="exec", outcome="succeeded"}', values: 0+100x60}
      - {series: 'fanfold_items_total{queue="exec", outcome="failed"}', values: 0+1x60}
      - {series: 'fanfold_items_total{queue="exec", outcome="throttled"}', values: 0+1x60}
      - {series: fanfold_runs_paused, values: 1x9 0x50}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 50m, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'fanfold_items_waiting{queue="exec"}', values: 9x60}
      - {series: 'fanfold_items_running{queue="exec"}', values: 0x60}
      - {series: 'fanfold_item_wait_seconds_count{queue="exec"}', values: 0x60}
      - {series: 'fanfold_items_total{queue="service.crm", outcome="succeeded"}', values: 0+100x60}
      - {series: 'fanfold_items_total{queue="service.crm", outcome="failed"}', values: 0+10x60}
      - {series: 'fanfold_items_total{queue="service.crm", outcome="throttled"}', values: 0+10x60}
      - {series: fanfold_runs_paused, values: 1x60}
      - {series: fanfold_redis_memory_ratio, values: 0.75x60}
      - {series: 'fanfold_queue_down{queue="service.crm"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="FanfoldHasNoLeader"}', value: 1}
          - {labels: '{alertname="FanfoldQueueIsStalled"}', value: 1}
          - {labels: '{alertname="FanfoldQueueIsDown"}', value: 1}
          - {labels: '{alertname="FanfoldItemsAreFailing"}', value: 1}
          - {labels: '{alertname="FanfoldIsThrottled"}', value: 1}
          - {labels: '{alertname="FanfoldRunHasPaused"}', value: 1}
          - {labels: '{alertname="FanfoldRedisIsNearlyFull"}', value: 1}
  - name: one fleet's leader does not hide that another has none
    interval: 1m
    input_series:
      - {series: 'fanfold_leader{namespace="sound"}', values: 1x60}
      - {series: 'fanfold_leader{namespace="gone"}', values: 1x9}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="FanfoldHasNoLeader", namespace="gone"}', value: 1}
