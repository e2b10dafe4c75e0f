# A model splits a support question into parts, each is answered alone, and one reply is written from them.
input:
  question: {type: string, default: "Can I export my data, and how long do you keep it after I cancel?"}
steps:
  sections:
    plan: {goal: "{{ input.question }}"}
  answers:
    for_each: "{{ sections }}"
    max_items: 8
    llm:
      system: You are a support agent. Answer in at most three sentences, and say so if you do not know.
      prompt: "A customer asked: {{ input.question }}\nAnswer only this part: {{ item.description }}"
  reply:
    llm:
      prompt: "Write one short reply to '{{ input.question }}' from these notes, in order:\n{{ answers | join('\n') }}"
output: "{{ reply }}"
