//! Where local mode keeps its runs.

mod file;
mod runs;

pub use self::file::RunFile;
pub use self::runs::{LocalRuns, UploadLock};
