//! Where local mode keeps its runs.

mod file;
mod shelf;

pub use self::file::RunFile;
pub use self::shelf::{Shelf, UploadLock};
