//! Draws a workflow as a Mermaid flowchart.

use super::model::Question;
use super::program::{Action, Group, Program, Source, Step};
use super::queued::Queued;

impl Program {
    pub fn mermaid(&self) -> String {
        let mut chart = Chart { lines: vec!["flowchart TD".into()], depth: 1, nodes: 0 };
        chart.group(&self.workflow.group);
        chart.lines.join("\n")
    }
}

struct Chart {
    lines: Vec<String>,
    depth: usize,
    nodes: usize,
}

impl Chart {
    fn line(&mut self, text: String) {
        self.lines.push(format!("{}{text}", "  ".repeat(self.depth)));
    }

    /// Ids are numbered because a step may be named `end` or another of Mermaid's keywords.
    fn id(&mut self) -> String {
        self.nodes += 1;
        format!("n{}", self.nodes)
    }

    fn group(&mut self, group: &Group) {
        let mut ids = Vec::from_iter(group.steps.iter().zip(&group.names).map(|(step, name)| self.step(name, step)));
        for (key, name) in group.keys.iter().zip(group.names.iter().skip(group.steps.len())) {
            let id = self.id();
            let reducer = key.reducer.map(|reducer| format!("<br/>{reducer}"));
            self.line(format!("{id}[(\"{}{}\")]", escape(name), reducer.unwrap_or_default()));
            ids.push(id);
        }
        for (member, waits) in group.waits_for.iter().enumerate() {
            waits.iter().for_each(|awaited| self.line(format!("{} --> {}", ids[*awaited], ids[member])));
        }
    }

    fn step(&mut self, name: &str, step: &Step) -> String {
        let id = self.id();
        let label = format!("\"{}<br/>{}\"", escape(name), describe(step));
        match &step.action {
            Action::Group(group) => self.subgraph(&id, &label, |chart| chart.group(group)),
            Action::Workflow { workflow, .. } => self.subgraph(&id, &label, |chart| chart.group(&workflow.group)),
            Action::Route { cases, default, .. } => self.subgraph(&id, &label, |chart| {
                let cases = cases
                    .iter()
                    .map(|(name, case)| (&**name, case))
                    .chain(default.iter().map(|case| ("default", case)));
                cases.for_each(|(name, case)| drop(chart.step(name, case)));
            }),
            _ if step.fan_out.is_some() => self.line(format!("{id}[[{label}]]")),
            Action::Queued(_) => self.line(format!("{id}[{label}]")),
            Action::Value(_) | Action::Vote(_) => self.line(format!("{id}({label})")),
        }
        id
    }

    fn subgraph(&mut self, id: &str, label: &str, contents: impl FnOnce(&mut Self)) {
        self.line(format!("subgraph {id}[{label}]"));
        self.depth += 1;
        contents(self);
        self.depth -= 1;
        self.line("end".into());
    }
}

fn describe(step: &Step) -> String {
    let action = match &step.action {
        Action::Queued(Queued::Model(call)) if matches!(call.question, Question::Plan { .. }) => "plan",
        Action::Queued(Queued::Model(_)) => "llm",
        Action::Queued(Queued::Call { .. }) => "call",
        Action::Queued(Queued::Http(_)) => "http",
        Action::Queued(Queued::Exec { .. }) => "exec",
        Action::Queued(Queued::Sleep { .. }) => "sleep",
        Action::Value(_) => "value",
        Action::Vote(_) => "vote",
        Action::Group(_) => "steps",
        Action::Workflow { .. } => "workflow",
        Action::Route { .. } => "route",
    };
    let fan_out = step.fan_out.as_ref().map(|fan_out| match fan_out.source {
        Source::ForEach { .. } => "for_each",
        Source::Repeat(_) => "repeat",
    });
    Vec::from_iter([action].into_iter().chain(fan_out).chain(step.when.as_ref().map(|_| "when"))).join(", ")
}

fn escape(text: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "_- ".contains(c);
    text.chars().map(|c| if plain(c) { c.to_string() } else { format!("#{};", c as u32) }).collect()
}
