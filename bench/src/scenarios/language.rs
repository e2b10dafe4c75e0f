//! Each construct at one size and at ten times that, in local mode. None may grow faster than its size.

use serde_json::{Value, json};

use crate::rig::{Rig, median_of, output_of, report, texts, timed};

/// A workflow, and its input and result at a size.
type Shape = (&'static str, &'static str, fn(usize) -> (Value, Value));

const SHAPES: [Shape; 3] = [
    (
        "100,000 items that each read a large earlier result",
        "steps:
  table: {value: {rows: '{{ input }}'}}
  parts: {repeat: '{{ input | length }}', max_items: 100000, sleep: {for: 0s, then: '{{ table.rows[index] }}'}}
output: '{{ parts }}'",
        |size| (json!(texts(size)), json!(texts(size))),
    ),
    (
        "1,000 fan-outs of 100 inside a fan-out",
        "steps:
  outer:
    for_each: '{{ input }}'
    max_items: 1000
    as: row
    steps: {inner: {repeat: 100, sleep: {for: 0s, then: '{{ row + index }}'}}}
    output: '{{ inner | last }}'
output: '{{ outer }}'",
        |size| ((0..size / 100).collect(), (0..size / 100).map(|row| row + 99).collect()),
    ),
    (
        "A reducer over 100,000 contributions",
        "reducers: {all: merge}
steps:
  parts: {for_each: '{{ input }}', max_items: 100000, into: all, value: '{{ {item: index} }}'}
output: '{{ all | length }}'",
        |size| (json!(texts(size)), json!(size)),
    ),
];

pub fn growth(rig: &Rig) {
    rig.local(1024, "");
    let show = |what: &str, [small, large]: [f64; 2]| {
        report(what, large, &format!("s, {:.1} × the time at a tenth the size", large / small))
    };
    for (what, workflow, make) in SHAPES {
        show(what, [10_000, 100_000].map(make).map(|(input, expected)| rig.time_run(3, workflow, &input, &expected)));
    }
    let check = |steps: usize| {
        let step = |at: usize| {
            format!("  s{at}: {{sleep: {{for: 1s, then: 'after {{{{ s{} }}}} and {{{{ s{} }}}}'}}}}\n", at - 1, at / 2)
        };
        rig.write("w.yaml", format!("steps:\n  s0: {{value: 0}}\n{}", String::from_iter((1..steps).map(step))));
        median_of(5, || timed(|| output_of(&mut rig.fanfold("check w.yaml"))).0)
    };
    show("`check` on 2,000 steps", [200, 2000].map(check));
}
