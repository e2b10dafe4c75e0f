apiVersion: 1
providers:
  - {name: Fanfold, type: file, options: {path: /etc/grafana/dashboards}}
