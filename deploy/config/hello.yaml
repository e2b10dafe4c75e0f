# Shows that the fleet works, with no provider.
input:
  names: {type: array, default: [world]}
steps:
  greetings:
    for_each: "{{ input.names }}"
    sleep: {for: 100ms, then: "Hello, {{ item }}"}
output: "{{ greetings }}"
