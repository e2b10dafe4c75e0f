# Three reviewers look for different faults, and two flags carry the vote.
# A reviewer that fails is a missing ballot, never an approval.
input:
  code: {type: string, default: "db.execute('SELECT * FROM users WHERE id = ' + request.args['id'])"}
steps:
  reviews:
    for_each:
      - {pattern: "SELECT .* \\+", reason: SQL is built from text}
      - {pattern: "request\\.args", reason: input is not validated}
      - {pattern: "password *=", reason: a password is in the code}
    on_error: continue
    sleep:
      for: 100ms
      then: {flagged: "{{ input.code | regex_search(item.pattern) is not none }}", reason: "{{ item.reason }}"}
  verdict:
    vote: {ballots: "{{ reviews }}", threshold: 2}
output: "{{ verdict }}"
