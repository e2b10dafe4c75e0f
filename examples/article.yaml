# Enriches an article through unlike branches, all at once. Try `--set language=French`.
input:
  article: {type: string, default: The crew splashed down safely. NASA called the flight a success.}
  language: {type: string, default: ""}
steps:
  summary:
    workflow: {file: parts/summary.yaml, with: {text: "{{ input.article }}"}}
  topics:
    workflow: {file: parts/topics.yaml, with: {text: "{{ input.article }}"}}
  sentiment:
    retry: {attempts: 3, backoff: 200ms}
    exec:
      command: [awk, '{ print /success|safely/ ? "positive" : "neutral" }']
      stdin: "{{ input.article }}"
  reading_seconds:
    value: "{{ (input.article | split | length) * 60 // 200 }}"
  translation:
    when: "{{ input.language }}"
    sleep: {for: 200ms, then: "To be translated into {{ input.language }}."}
