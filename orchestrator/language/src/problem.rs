//! What is wrong with a workflow, shown as a compiler would show it.

use std::fmt;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use fanfold_common::run::Bundle;

const MOST_SHOWN: usize = 50;

/// Bytes of a file.
pub type Span = std::ops::Range<usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    CollidingWrites,
    UnknownName,
    Cycle,
    DecorativePlan,
    InvalidWorkflow,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub kind: Kind,
    pub span: Span,
    pub message: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(kind: Kind, span: Span, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { kind, span, message: message.into(), remedy: remedy.into() }
    }

    pub fn invalid(span: Span, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(Kind::InvalidWorkflow, span, message, remedy)
    }
}

/// "did you mean …?" if a choice is close to `typed`, and otherwise some of the choices.
pub fn suggest<'c>(typed: &str, choices: impl IntoIterator<Item = &'c str>) -> String {
    const MOST_LISTED: usize = 25;
    let choices = Vec::from_iter(choices);
    let allowed = typed.len().div_ceil(3);
    let similar = choices.iter().filter(|choice| choice.len().abs_diff(typed.len()) <= allowed && typed.len() < 200);
    let distances = similar.map(|choice| (strsim::osa_distance(&typed.to_lowercase(), &choice.to_lowercase()), choice));
    match distances.min_by_key(|(distance, _)| *distance) {
        Some((distance, closest)) if distance <= allowed => format!("did you mean `{closest}`?"),
        _ if choices.is_empty() => "there are none here".into(),
        _ if choices.len() > MOST_LISTED => format!("choose from `{}`, …", choices[..MOST_LISTED].join("`, `")),
        _ => format!("choose from `{}`", choices.join("`, `")),
    }
}

/// Everything that is wrong with a workflow and the files it names.
#[derive(Debug, thiserror::Error)]
pub struct Problems {
    files: Bundle,
    /// Each with the position of its file in `files`.
    problems: Vec<(usize, Problem)>,
}

impl Problems {
    pub(super) fn new(files: Bundle, mut problems: Vec<(usize, Problem)>) -> Self {
        problems.sort_by(|(a, first), (b, second)| {
            (a, first.span.start, &first.message).cmp(&(b, second.span.start, &second.message))
        });
        problems.dedup();
        Self { files, problems }
    }

    /// The first problem, in one line.
    pub fn summary(&self) -> String {
        self.problems.first().map(|(_, problem)| problem.message.clone()).unwrap_or_default()
    }

    pub fn render(&self, colour: bool) -> String {
        let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
        let mut reports = Vec::new();
        for (file, problem) in self.problems.iter().take(MOST_SHOWN) {
            let (path, text) = self.files.0.get_index(*file).expect("problems are in files that were read");
            let span = text.floor_char_boundary(problem.span.start)..text.ceil_char_boundary(problem.span.end);
            let source = Snippet::source(text).path(path).annotation(AnnotationKind::Primary.span(span));
            let title = Level::ERROR.primary_title(&problem.message).id(<&str>::from(problem.kind));
            reports.push(renderer.render(&[title.element(source).element(Level::HELP.message(&problem.remedy))]));
        }
        if self.problems.len() > MOST_SHOWN {
            reports.push(format!("and {} more", self.problems.len() - MOST_SHOWN));
        }
        reports.join("\n\n")
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.render(false))
    }
}
