//! The sizes past which Fanfold refuses work. `docs/workflows.md` lists them for users.

pub const MIB: usize = 1 << 20;

pub const WORKFLOW_BYTES: usize = MIB;
/// A workflow together with the workflows and `files` that it names.
pub const BUNDLE_BYTES: usize = 64 * MIB;
/// Groups, route cases and workflow files inside one another.
pub const WORKFLOW_DEPTH: usize = 16;
/// The steps of a workflow, counting a workflow file each time that it is used.
pub const WORKFLOW_STEPS: usize = 100_000;
/// An item's rendered action, or its result.
pub const ITEM_BYTES: usize = 8 * MIB;
/// The items of one run, or of one row of a batch.
pub const ITEMS: usize = 1_000_000;
/// The steps and fan-out elements of one run or row, inline ones included.
pub const EVALUATIONS: usize = 5 * ITEMS;
/// The input or the result of one run or row. Redis takes at most twice this in one value.
pub const ROW_BYTES: usize = 256 * MIB;
/// Any value between steps, such as all the results of one fan-out.
pub const VALUE_BYTES: usize = 1024 * MIB;
/// Lists and objects inside one another. `serde_json` stops at 128, and our records add a few levels.
pub const VALUE_DEPTH: usize = 120;

/// One read from the store, unless a single value is larger.
pub const READ_BYTES: usize = MIB;

/// The cap, unless one is set.
pub const DEFAULT_CAP: u32 = 1024;
/// Unless a cap is set, a queue with no `concurrency` runs this many items at once. A provider's then grows.
pub const DEFAULT_QUEUE_CONCURRENCY: u32 = 32;
