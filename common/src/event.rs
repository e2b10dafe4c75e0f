use serde::Serialize;

use crate::failure::Failure;
use crate::ids::{Path, WorkerId};
use crate::time::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Started,
    Succeeded,
    Retrying,
    FellBack,
    Failed,
    Cancelled,
}

/// One line of `--events`.
#[derive(Debug, Serialize)]
pub struct Event<'a, V> {
    pub event: EventKind,
    pub path: &'a Path,
    pub attempt: u32,
    pub at_ms: Millis,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<&'a V>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a Failure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<WorkerId>,
}
