# Three reviewers each look for one kind of fault, and two flags carry the vote.
input:
  code: {type: string, default: "db.execute('SELECT * FROM users WHERE id = ' + request.args['id'])"}
steps:
  reviews:
    for_each: [injection, missing validation of input, missing access control]
    on_error: continue
    llm:
      system: You review code for security. Flag it only for the fault that you are asked about.
      prompt: "Does this code suffer from {{ item }}?\n\n{{ input.code }}"
      schema:
        type: object
        properties: {reason: {type: string, maxLength: 200}, flagged: {type: boolean}}
        required: [reason, flagged]
  verdict:
    vote: {ballots: "{{ reviews }}", threshold: 2}
output: "{{ verdict }}"
