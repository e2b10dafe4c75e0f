# Enriches one article, or with --each a table of them. A branch that fails leaves the others' results standing.
input:
  text: {type: string}
  language: {type: string, default: ""}
on_error: continue
steps:
  summary:
    llm: {prompt: "Summarize in one sentence:\n{{ input.text }}", max_tokens: 200}
  sentiment:
    llm:
      prompt: "What is the sentiment of this text?\n{{ input.text }}"
      schema: {enum: [positive, neutral, negative]}
      max_tokens: 50
  topics:
    llm:
      prompt: "Name up to three topics of this text, in a word or two each:\n{{ input.text }}"
      schema: {type: array, items: {type: string}, maxItems: 3}
      max_tokens: 100
  reading_seconds:
    value: "{{ (input.text | split | length) * 60 // 200 }}"
  translation:
    when: "{{ input.language }}"
    llm: {prompt: "Translate into {{ input.language }}:\n{{ summary }}", max_tokens: 200}
