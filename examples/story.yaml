# Three sections, two at a time. In plan order the longest starts last, and the story takes 1.3s.
# With `--set estimates=true` it starts first, and the story takes 1s.
input:
  estimates: {type: boolean, default: false}
steps:
  sections:
    for_each:
      - {ms: 300, text: The lighthouse went dark.}
      - {ms: 600, text: The keeper climbed the stairs.}
      - {ms: 1000, text: By dawn every boat was home.}
    concurrency: 2
    estimate: "{{ item.ms if input.estimates else 0 }}ms"
    sleep: {for: "{{ item.ms }}ms", then: "{{ item.text }}"}
output: "{{ sections | join(' ') }}"
