# Splits a question into parts at run time, answers them side by side, and merges the answers in order.
# A plan of no parts or of one skips the fan-out.
input:
  question: {type: string, default: "Can I export my data? How long is it kept?"}
steps:
  parts:
    value: "{{ input.question | split('?') | map('trim') | select | list }}"
  reply:
    route:
      by: "{{ parts | length }}"
      cases:
        0: {value: There is nothing to answer.}
        1: {sleep: {for: 100ms, then: "On '{{ parts[0] }}': see the handbook."}}
      default:
        steps:
          answers:
            for_each: "{{ parts }}"
            max_items: 8
            sleep: {for: "{{ 300 // (index + 1) }}ms", then: "{{ index + 1 }}. On '{{ item }}': see the handbook."}
        output: "{{ answers | join('\n') }}"
output: "{{ reply }}"
