input:
  text: {type: string}
steps:
  first_sentence:
    exec: {command: [cut, -d., -f1], stdin: "{{ input.text }}"}
output: "{{ first_sentence }}."
