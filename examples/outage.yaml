# Replies from three sources. The status page hangs, so it times out into its fallback and keeps its label.
reducers: {evidence: append}
steps:
  handbook:
    into: evidence
    sleep: {for: 200ms, then: {source: handbook, says: Outages are credited.}}
  status_page:
    into: evidence
    timeout: 300ms
    fallback: {source: status page, says: No answer.}
    sleep: {for: 1m, then: {source: status page, says: All is well.}}
  account:
    into: evidence
    deadline: 5s
    fallback: {source: account, says: No answer.}
    sleep: {for: 20ms, then: {source: account, says: On the business plan.}}
output: |-
  {% for found in evidence %}[{{ found.source }}] {{ found.says }}{{ '\n' if not loop.last }}{% endfor %}
