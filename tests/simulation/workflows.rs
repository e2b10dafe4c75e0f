//! Random workflows give what a plain sequential evaluation gives, under any cap, finish order and interruption.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fanfold::{Options, Resume, RowResult, State};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::slot::Outcome;
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use crate::link::up_to;
use crate::world::World;
use crate::{Verdict, for_seeds, simulate};

struct Step {
    name: String,
    is_skipped: bool,
    /// The number of elements, and whether failures among them are tolerated.
    fan_out: Option<(usize, bool)>,
    has_fallback: bool,
    is_contributed: bool,
    action: Action,
}

enum Action {
    /// Gives its own name and all that it reads.
    Leaf {
        is_queued: bool,
        reads: Vec<String>,
    },
    Group(Group),
    /// Takes the first case for the element 0 of the nearest fan-out.
    Route(String, Box<[Step; 2]>),
}

struct Group {
    /// In an order in which they can be evaluated.
    steps: Vec<Step>,
    /// The order in which they are written.
    declared: Vec<usize>,
    is_tolerant: bool,
}

fn one_in(n: u8) -> bool {
    fastrand::u8(..n) == 0
}

/// `steps` and `elements` are the names in scope.
fn random_group(prefix: &str, steps: &[String], elements: &[String], may_tolerate: bool) -> Group {
    let (mut visible, mut made) = (steps.to_vec(), Vec::new());
    for number in 0..fastrand::usize(1..4) + usize::from(prefix == "s") {
        let step = random_step(format!("{prefix}{number}"), &visible, elements);
        visible.push(step.name.clone());
        made.push(Step { is_contributed: one_in(3), ..step });
    }
    let mut declared = Vec::from_iter(0..made.len());
    fastrand::shuffle(&mut declared);
    Group { steps: made, declared, is_tolerant: may_tolerate && fastrand::bool() }
}

fn random_step(name: String, steps: &[String], elements: &[String]) -> Step {
    let fan_out = one_in(3).then(|| (fastrand::usize(..4), fastrand::bool()));
    let elements = [elements, &Vec::from_iter(fan_out.map(|_| format!("{name}_item")))].concat();
    let action = match (fastrand::u8(..6), elements.last()) {
        (0 | 1, _) if name.len() < 4 => Action::Group(random_group(&name, steps, &elements, fan_out.is_none())),
        (2, Some(by)) if name.len() < 4 => Action::Route(
            by.clone(),
            ["a", "b"].map(|case| random_step(format!("{name}{case}"), steps, &elements)).into(),
        ),
        (kind, _) => Action::Leaf {
            is_queued: kind != 3,
            reads: steps.iter().filter(|_| one_in(3)).chain(&elements).cloned().collect(),
        },
    };
    Step { name, is_skipped: one_in(10), fan_out, has_fallback: one_in(6), is_contributed: false, action }
}

impl Group {
    fn write(&self, form: &mut Map<String, Value>) {
        let steps = self.declared.iter().map(|at| (self.steps[*at].name.clone(), self.steps[*at].write()));
        form.insert("steps".into(), Value::Object(steps.collect()));
        form.extend(
            self.steps.iter().any(|step| step.is_contributed).then(|| ("reducers".into(), json!({"key": "append"}))),
        );
        form.extend(self.is_tolerant.then(|| ("on_error".into(), json!("continue"))));
    }
}

impl Step {
    fn write(&self) -> Value {
        let mut form = Map::new();
        match &self.action {
            Action::Leaf { is_queued, reads } => {
                let value = json!(Vec::from_iter(
                    [self.name.clone()].into_iter().chain(reads.iter().map(|read| format!("{{{{ {read} }}}}")))
                ));
                form.extend([if *is_queued {
                    ("sleep".into(), json!({"for": "0s", "then": value}))
                } else {
                    ("value".into(), value)
                }]);
            }
            Action::Group(group) => group.write(&mut form),
            Action::Route(by, cases) => {
                form.insert("route".into(), json!({"by": format!("{{{{ {by} }}}}"), "cases": {"0": cases[0].write()}, "default": cases[1].write()}));
            }
        }
        let mut add = |is_wanted: bool, key: &str, value: Value| form.extend(is_wanted.then(|| (key.into(), value)));
        let (count, is_tolerant) = self.fan_out.unwrap_or_default();
        add(self.fan_out.is_some(), "for_each", json!(Vec::from_iter(0..count)));
        add(self.fan_out.is_some(), "as", json!(format!("{}_item", self.name)));
        add(self.fan_out.is_some(), "on_empty", json!("continue"));
        add(is_tolerant, "on_error", json!("continue"));
        add(self.is_skipped, "when", json!(false));
        add(self.has_fallback, "fallback", json!("fallback"));
        add(self.is_contributed, "into", json!("key"));
        add(one_in(4), "concurrency", json!(1));
        add(one_in(4), "estimate", json!(format!("{}s", fastrand::u8(..))));
        Value::Object(form)
    }
}

fn is_broken(value: &Value) -> bool {
    value.to_string().bytes().map(usize::from).sum::<usize>() % 7 == 0
}

#[derive(Clone)]
enum Ended {
    /// The value, what it contributes, and how many failures it tolerated.
    Done(Value, Vec<Value>, usize),
    Skipped,
    Failed,
}

impl Ended {
    fn of(value: Value, tolerated: usize) -> Self {
        Self::Done(value.clone(), vec![value], tolerated)
    }

    fn value(&self) -> Value {
        if let Self::Done(value, ..) = self { value.clone() } else { Value::Null }
    }

    fn contributions(&self) -> Vec<Value> {
        if let Self::Done(_, contributions, _) = self { contributions.clone() } else { Vec::new() }
    }

    fn errors(&self) -> usize {
        match self {
            Self::Done(.., tolerated) => *tolerated,
            Self::Skipped => 0,
            Self::Failed => 1,
        }
    }
}

/// The reference: one thing at a time, with no slots, messages or waits.
#[derive(Clone)]
struct Sequential {
    names: Vec<(String, Ended)>,
    has_breakages: bool,
}

impl Sequential {
    fn get(&self, name: &str) -> &Ended {
        &self.names.iter().rfind(|(known, _)| known == name).unwrap().1
    }

    fn group(mut self, group: &Group) -> Ended {
        for step in &group.steps {
            match self.step(step) {
                Ended::Failed if !group.is_tolerant => return Ended::Failed,
                ended => self.names.push((step.name.clone(), ended)),
            }
        }
        let (mut fields, mut tolerated) = (Map::new(), 0);
        for step in group.declared.iter().map(|at| &group.steps[*at]) {
            let ended = self.get(&step.name);
            tolerated += ended.errors();
            if step.is_contributed {
                fields.entry("key").or_insert(json!([])).as_array_mut().unwrap().extend(ended.contributions());
            } else if !matches!(ended, Ended::Skipped) {
                fields.insert(step.name.clone(), ended.value());
            }
        }
        Ended::of(Value::Object(fields), tolerated)
    }

    fn step(&self, step: &Step) -> Ended {
        let reads = if let Action::Leaf { reads, .. } = &step.action { &reads[..] } else { &[] };
        let is_starved = reads.iter().any(|read| !read.ends_with("_item") && matches!(self.get(read), Ended::Failed));
        let Some((count, is_tolerant)) = step.fan_out else {
            return if step.is_skipped && !is_starved { Ended::Skipped } else { self.once(step, is_starved) };
        };
        if is_starved || step.is_skipped {
            return if is_starved { Ended::Failed } else { Ended::Skipped };
        }
        let elements = Vec::from_iter((0..count).map(|index| {
            let mut inner = self.clone();
            inner.names.push((format!("{}_item", step.name), Ended::of(json!(index), 0)));
            inner.once(step, false)
        }));
        let failures = elements.iter().filter(|ended| matches!(ended, Ended::Failed)).count();
        if failures > 0 && (failures == count || !is_tolerant) {
            return Ended::Failed;
        }
        let contributions = elements.iter().flat_map(Ended::contributions).collect();
        Ended::Done(
            elements.iter().map(Ended::value).collect(),
            contributions,
            elements.iter().map(Ended::errors).sum(),
        )
    }

    fn once(&self, step: &Step, is_starved: bool) -> Ended {
        let ended = match &step.action {
            _ if is_starved => Ended::Failed,
            Action::Leaf { is_queued, reads } => {
                let value =
                    [json!(step.name)].into_iter().chain(reads.iter().map(|read| self.get(read).value())).collect();
                if *is_queued && self.has_breakages && is_broken(&value) { Ended::Failed } else { Ended::of(value, 0) }
            }
            Action::Group(group) => self.clone().group(group),
            Action::Route(by, cases) => match self.step(&cases[usize::from(self.get(by).value() != 0)]) {
                Ended::Done(value, _, tolerated) => Ended::of(value, tolerated),
                other => other,
            },
        };
        if matches!(ended, Ended::Failed) && step.has_fallback { Ended::of(json!("fallback"), 0) } else { ended }
    }
}

fn compare(group: &Group, has_breakages: bool, result: Option<RowResult>, workflow: &str) -> Verdict {
    let expected = Sequential { names: Vec::new(), has_breakages }.group(group);
    let expected = (matches!(expected, Ended::Done(..)).then(|| expected.value().to_string()), expected.errors());
    let got = result.map(|result| (result.value.map(|json| json.to_string()), result.errors.len()));
    if got.as_ref() == Some(&expected) {
        Ok(())
    } else {
        Err(format!("{workflow}\ngives {got:?}\nand not {expected:?}"))
    }
}

async fn scenario() -> Verdict {
    let (group, mut form) = (random_group("s", &[], &[], true), Map::new());
    group.write(&mut form);
    let (workflow, has_breakages) = (Value::Object(form).to_string(), Arc::new(AtomicBool::new(true)));
    let breaks = has_breakages.clone();
    let mut world = World::new(
        fastrand::usize(1..6),
        None,
        Arc::new(move |_, value| {
            (
                up_to(40),
                (breaks.load(Ordering::Relaxed) && is_broken(value))
                    .then(|| Outcome::Failed(Failure::new(Code::HttpStatus, ""))),
            )
        }),
    );
    world.add_orchestrator();
    world.add_worker(4);
    let mut run = world.submit(&workflow, &json!({}), Options { events: fastrand::bool(), ..Options::default() }).await;
    let id = run.spec.id.clone();
    for _ in 0..fastrand::usize(..4) {
        sleep(up_to(60)).await;
        match fastrand::u8(..4) {
            0 => drop(world.client.pause(&id).await.unwrap()),
            1 => drop(world.client.cancel(&id).await.unwrap()),
            2 => drop(world.client.resume(&id, &Resume::default()).await.unwrap()),
            _ => {
                world.orchestrators.remove(0).0.crashed.cancel();
                world.add_orchestrator();
            }
        }
    }
    let result = loop {
        let (rested, result) = world.finish(run).await?;
        if !matches!(rested.status.state, State::Paused | State::Cancelled) {
            break result;
        }
        run = world.client.resume(&id, &Resume::default()).await.unwrap();
    };
    compare(&group, true, result, &workflow)?;

    has_breakages.store(false, Ordering::Relaxed);
    let (_, repaired) =
        world.finish(world.client.resume(&id, &Resume { fallbacks: true, ..Resume::default() }).await.unwrap()).await?;
    compare(&group, false, repaired, &workflow)
}

#[test]
fn random_workflows_agree_with_sequential_evaluation_before_and_after_a_repair() {
    for_seeds(500, |seed| simulate(seed, scenario));
}
