input:
  text: {type: string}
steps:
  long_words:
    exec: {command: [awk, -F, "[^A-Za-z]+", '{ for (i = 1; i <= NF; i++) if (length($i) > 5) print $i }'], stdin: "{{ input.text }}"}
output: "{{ long_words | lower | split | unique | list }}"
