# fanfold run examples/handler/score.yaml --each examples/tickets.csv --config examples/handler/fanfold.toml
steps:
  score:
    call: {handler: score, with: "{{ input.text }}"}
