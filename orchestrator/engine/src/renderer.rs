//! How a run's templates are rendered. One that is slow may go on elsewhere, while the engine serves the other runs.

use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_language::data::Value;
use fanfold_language::template::{Names, Template};

use crate::scope::Scope;

/// While it [waits](Self::is_waiting), whatever has been rendered is void. The engine then puts that work off, and does
/// it again once the result is there.
pub trait Renderer: Send + Sync {
    /// Nothing if it has to wait.
    fn render(&self, template: &Arc<Template>, scope: &Scope) -> Option<Result<Value, Failure>>;

    /// It stops waiting only in [`begin_turn`](Self::begin_turn).
    fn is_waiting(&self) -> bool {
        false
    }

    fn begin_turn(&self) {}

    /// Drops the results that it keeps for scopes which have ended, and returns the bytes of the rest.
    fn tidy(&self) -> usize {
        0
    }
}

/// Renders each template at once, however long that takes.
pub struct Blocking;

impl Renderer for Blocking {
    fn render(&self, template: &Arc<Template>, scope: &Scope) -> Option<Result<Value, Failure>> {
        Some(scope.value().render(template))
    }
}

/// A scope, with what renders the templates in it.
#[derive(Clone, Copy)]
pub struct Rendering<'r>(pub &'r dyn Renderer, pub &'r Scope);

impl Names for Rendering<'_> {
    fn render(&self, template: &Arc<Template>) -> Result<Value, Failure> {
        self.0.render(template, self.1).unwrap_or_else(|| Err(not_yet()))
    }
}

/// For a value that can be done without, such as an early estimate.
pub struct IfQuick(pub Value);

impl Names for IfQuick {
    fn render(&self, template: &Arc<Template>) -> Result<Value, Failure> {
        template.render_if_quick(&self.0).ok_or_else(not_yet)
    }
}

fn not_yet() -> Failure {
    Failure::new(Code::Template, "it has not been rendered yet")
}
