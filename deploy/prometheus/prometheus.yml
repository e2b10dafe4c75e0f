global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: fanfold
    # Compose gives a service one address for each replica.
    dns_sd_configs:
      - {names: [orchestrator, worker], type: A, port: 9400, refresh_interval: 10s}
    # The alerts and the dashboard tell fleets apart by this label, which Kubernetes sets by itself.
    relabel_configs:
      - {target_label: namespace, replacement: fanfold}
