# Enriches each row of tickets.csv. The two commands of a row, and those of all rows, run side by side.
input:
  text: {type: string}
steps:
  words:
    exec: {command: [wc, -w], stdin: "{{ input.text }}", parse: json}
  checksum:
    exec: {command: [cksum], stdin: "{{ input.text | lower }}"}
output:
  words: "{{ words }}"
  order: "{{ input.text | regex_search('[A-Z]-[0-9]+') }}"
  fingerprint: "{{ checksum | split | first }}"
