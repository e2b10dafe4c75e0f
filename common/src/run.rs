//! A run as it is stored. Each part has one writer: the submitter writes the [`Spec`] once, clients write the
//! [`Controls`], and the leader writes the [`Status`].

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::Json;
use crate::failure::StepFailure;
use crate::found_limit::FoundLimit;
use crate::ids::{Digest, Path, RowContent, RunId, RunKey};
use crate::money::{Money, Overruns, Usage};
use crate::records::{Offer, Reply};
use crate::tally::Tally;
use crate::time::{Millis, millis};
use crate::waiting::WaitReason;

/// Rows are opened, and their slots are stored, a page at a time. A run that is not a batch has one row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Page(pub usize);

impl Page {
    /// Part of the stored format.
    pub const ROWS: usize = 256;

    pub fn of(row: usize) -> Self {
        Self(row / Self::ROWS)
    }

    pub fn of_item(path: &Path) -> Self {
        Self::of(path.row().unwrap_or(0))
    }

    pub fn rows(self, total: usize) -> Range<usize> {
        self.0 * Self::ROWS..total.min((self.0 + 1) * Self::ROWS)
    }
}

/// A workflow's text, pinned with that of every file it names. The first entry is the workflow itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle(pub IndexMap<String, String>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub format: u32,
    pub id: RunId,
    pub key: RunKey,
    /// The workflow's `name`, or else its file's.
    pub name: String,
    /// The hash of the stored [`Bundle`], so that a leader compiles a workflow once for many runs.
    pub bundle: Digest,
    /// The hash of the workflow's and the input's content, which decides whether an id may be joined.
    pub content: Digest,
    pub created_ms: Millis,
    pub rows: usize,
    /// Roughly what its largest input takes in memory. Format 1 did not record it.
    #[serde(default)]
    pub input_memory: usize,
    pub batch: Option<Batch>,
    /// The files that it was read from, so that no later `-o` replaces one.
    pub sources: Vec<PathBuf>,
    /// Whether results of another run were cached for it.
    pub reuses: bool,
    /// Whether it asks again what kept runs have answered.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fresh: bool,
    pub origin: Origin,
    /// Where the request that made it is answered, if that came on an intake queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply: Option<Reply>,
    #[serde(default)]
    pub text_input: TextInput,
    /// What its submitter had configured, so that a command with other settings does not join it unawares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub offers: Vec<Offer>,
}

/// The part of an input that came as bare text, so that nothing says whether `0` is a number, a boolean or a name.
/// A batch's own rows are described by [`Batch::cells`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextInput {
    #[default]
    None,
    /// These fields, as from `--set`.
    Fields(Vec<String>),
    /// The input is a list of a table's rows.
    Table,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Client,
    Api,
    /// The queue that its request came on.
    Intake(Arc<str>),
}

impl Spec {
    /// Its workflow's name under `[workflows]`, if it has one.
    pub fn configured_name(&self) -> Option<&str> {
        (!matches!(self.origin, Origin::Client)).then_some(&self.name)
    }

    pub fn is_from_intake(&self) -> bool {
        matches!(self.origin, Origin::Intake(_))
    }

    /// Whether its items wait out an outage, since no caller waits for them.
    pub fn is_unattended(&self) -> bool {
        self.batch.is_some() || self.is_from_intake()
    }

    /// Sorts runs by when they were created, and ends in the id.
    pub fn listing(&self) -> String {
        format!("{:014}-{}", self.created_ms, self.id)
    }

    pub fn pages(&self) -> impl Iterator<Item = Page> + use<> {
        (0..self.rows.div_ceil(Page::ROWS)).map(Page)
    }
}

/// A row of a batch: its line in the file, its fields, and why it could not be read whole, in which case it fails.
#[derive(Debug, Serialize, Deserialize)]
pub struct Row(pub u64, pub Json, #[serde(default, skip_serializing_if = "Option::is_none")] pub Option<String>);

impl Row {
    pub fn content(&self) -> RowContent {
        Digest::of(self.1.get().as_bytes()).prefix().into()
    }

    /// The content of a row as it is stored. All inputs that are not a batch's count as one.
    pub fn content_of(stored: &Json, spec: &Spec) -> RowContent {
        let row = spec.batch.as_ref().and_then(|_| serde_json::from_str::<Self>(stored.get()).ok());
        row.map_or(0.into(), |row| row.content())
    }
}

/// What the rows of a batch have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    /// The rows' own fields, in the order first seen.
    pub columns: Vec<String>,
    /// Those of them that held only numbers in a spreadsheet.
    pub numeric_columns: Vec<String>,
    /// The fields of a row's result, if the workflow names them.
    pub result_columns: Option<Vec<String>>,
    /// Whether the fields are cells, which hold only text, rather than JSON values.
    pub cells: bool,
    /// An object of the fields supplied to every row.
    pub shared: Json,
    /// For the fields of declared numbers that are not all written as JSON writes them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub decimal_marks: BTreeMap<String, DecimalMark>,
    #[serde(default, skip_serializing_if = "FileFacts::is_plain")]
    pub file: FileFacts,
}

/// What matters of a batch's file only to its output and its closing line. It is not part of the run's content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileFacts {
    pub has_byte_order_mark: bool,
    /// The columns that held dates or times in a spreadsheet.
    pub date_columns: Vec<String>,
    pub blank_rows: u64,
    /// Rows that omit their last cells.
    pub short_rows: u64,
    /// Whether it is an earlier run's output, in which some row had failed.
    pub has_errors: bool,
    /// The line and the column of the first cell that no sheet can hold.
    pub oversize_cell: Option<(u64, String)>,
}

impl FileFacts {
    fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DecimalMark {
    Point,
    Comma,
    /// A comma where there is one. A sheet's own numbers are read with a point, whatever its text has.
    CommaOrPoint,
    /// The column does not say, so a number such as `1,234` cannot be read.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Controls {
    /// Rises with every change, so that two clients cannot overwrite each other.
    pub revision: u32,
    /// Rises with every `resume`. Failures of an earlier generation are run again.
    pub generation: u32,
    /// Items that fell back before this generation are run again too.
    pub redo_fallbacks_before: u32,
    /// Likewise, for each step that has paused the run by never succeeding.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub redo_steps_before: BTreeMap<Arc<str>, u32>,
    #[serde(rename = "wish")]
    pub desired: DesiredState,
    pub jobs: Option<NonZeroU32>,
    pub priority: i32,
    pub events: bool,
    pub budget: Option<Money>,
}

impl Controls {
    pub fn redo_fallbacks_before_in(&self, step: &str) -> u32 {
        self.redo_steps_before.get(step).copied().unwrap_or(0).max(self.redo_fallbacks_before)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DesiredState {
    #[default]
    Run,
    Pause,
    Cancel,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    Paused,
    Succeeded,
    Partial,
    Failed,
    Cancelled,
    /// Never stored: a local run that is `Running` with no process behind it.
    Interrupted,
    /// Never stored: an [`Upload`].
    Uploading,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Partial | Self::Failed | Self::Cancelled)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub generation: u32,
    pub state: State,
    /// Why the run has paused or failed.
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::if_readable")]
    pub waiting: Option<WaitReason>,
    pub items_waiting: usize,
    pub items_running: usize,
    /// Whether the run has been paused, and the leader is still working results into its rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pausing: bool,
    pub tally: Tally,
    /// Over all generations.
    pub spent: Usage,
    /// The worst cost of the calls that are running. If their admissions are lost with a local process, it is spent.
    pub reserved: Money,
    /// By provider, over all generations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub overruns: BTreeMap<Arc<str>, Overruns>,
    /// By the name of each of its queues for which one was found.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub found_limits: BTreeMap<String, FoundLimit>,
    /// The steps of a batch that have had many items fail and none succeed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing_steps: Vec<Arc<str>>,
    /// Every row before this one has its result.
    pub rows_in_order: usize,
    pub paging: Paging,
    /// Some recent times, oldest first, with the rows or items that had ended by then. They give the rate.
    pub milestones: Vec<(Millis, usize)>,
    pub ended_ms: Option<Millis>,
    /// When it will be erased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_ms: Option<Millis>,
}

impl Status {
    pub fn kept_for(self, retention: Option<Duration>) -> Self {
        Self { expires_ms: self.ended_ms.zip(retention).map(|(ended, retention)| ended + millis(retention)), ..self }
    }

    /// Whether the leader has unloaded the run.
    pub fn is_inactive(&self) -> bool {
        self.state != State::Running && self.items_running == 0 && !self.is_pausing
    }
}

/// Where a new leader picks up: it replays the open pages and never reads the closed ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Paging {
    pub open: Vec<Page>,
    /// The first row that has not been started.
    pub next_row: usize,
    pub closed: Tally,
}

#[derive(Clone, Debug)]
pub struct Run {
    pub spec: Spec,
    pub controls: Controls,
    pub status: Status,
}

impl Run {
    /// A status from before the latest `resume` says nothing but what has been spent.
    pub fn new(spec: Spec, controls: Controls, status: Option<Status>) -> Self {
        let generation = controls.generation;
        let status = match status.unwrap_or_default() {
            status if status.generation == generation => status,
            Status { spent, reserved, overruns, .. } => {
                Status { generation, spent, reserved, overruns, ..Status::default() }
            }
        };
        Self { spec, controls, status }
    }

    /// Whether the leader has carried out a request to pause or cancel.
    pub fn has_stopped_as_asked(&self) -> bool {
        self.is_inactive() || self.controls.desired != DesiredState::Cancel && self.status.state != State::Running
    }

    /// Whether it ended before `cutoff_ms`. An unfinished run never expires.
    pub fn has_expired(&self, cutoff_ms: Millis) -> bool {
        self.is_inactive() && self.status.ended_ms.is_some_and(|ended| ended < cutoff_ms)
    }

    /// Whether nothing more will happen until someone asks for it.
    pub fn is_inactive(&self) -> bool {
        self.status.is_inactive() && (self.controls.desired != DesiredState::Cancel || self.status.state.has_ended())
    }
}

/// The input of a run that has not been submitted. It is still being sent, or the command that sent it was killed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    pub id: RunId,
    pub name: String,
    pub started_ms: Millis,
}

/// What became of one row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowResult {
    /// Absent if the row failed.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::present")]
    pub value: Option<Json>,
    /// Why the row failed or, beside a value, the failures that were tolerated.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<StepFailure>,
}
