//! One local run's SQLite file, and the locks beside it. The system frees a lock when its process dies.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fanfold_common::ids::RunId;
use fanfold_common::run::{Run, State};
use fanfold_store::sqlite::{POINTERS_SUFFIX, SqliteStore};

use crate::Client;
use crate::client::ClientError;

/// Whoever holds this lock runs the run.
const RUNNING: &str = "-lock";
/// Each command that is submitting the run shares this lock. Its file is there until one has tidied up.
const UPLOADING: &str = "-upload";

/// The files of a run. They can be looked at and removed without being opened, which a full disk would not allow.
#[derive(Clone)]
pub(super) struct Location(pub PathBuf);

#[derive(Clone)]
pub struct RunFile {
    pub store: SqliteStore,
    id: RunId,
    pub(super) location: Location,
}

impl Location {
    fn beside(&self, suffix: &str) -> PathBuf {
        let mut name = self.0.clone().into_os_string();
        name.push(suffix);
        name.into()
    }

    fn lock_file(&self, suffix: &str) -> io::Result<File> {
        File::options().create(true).append(true).open(self.beside(suffix))
    }

    pub fn is_attended(&self) -> bool {
        File::open(self.beside(RUNNING)).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub fn begin_upload(&self) -> io::Result<File> {
        let lock = self.lock_file(UPLOADING)?;
        lock.lock_shared().map(|()| lock)
    }

    pub fn is_uploading(&self) -> bool {
        File::open(self.beside(UPLOADING)).is_ok_and(|file| file.try_lock().is_err())
    }

    /// Whether a command that was submitting the run has ended, and none is left.
    pub fn has_ended_upload(&self) -> bool {
        self.beside(UPLOADING).exists() && !self.is_uploading()
    }

    pub fn forget_upload(&self) -> Result<()> {
        remove(&self.beside(UPLOADING))
    }

    pub fn remove(&self) -> Result<()> {
        [POINTERS_SUFFIX, "", "-wal", "-shm", RUNNING, UPLOADING]
            .iter()
            .try_for_each(|suffix| remove(&self.beside(suffix)))
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

impl RunFile {
    pub(super) fn open(id: &RunId, location: Location) -> Result<Self> {
        Ok(Self { store: SqliteStore::open(&location.0)?, id: id.clone(), location })
    }

    pub fn client(&self) -> Client {
        Client::new(Arc::new(self.store.clone()))
    }

    /// Whoever gets this lock runs the run.
    pub fn try_lock(&self) -> Option<File> {
        self.location.lock_file(RUNNING).ok().filter(|file| file.try_lock().is_ok())
    }

    /// The run, as `interrupted` if it is unfinished and no process is running it.
    pub async fn run(&self) -> Result<Run, ClientError> {
        let is_attended = self.location.is_attended();
        let mut run = self.client().run(&self.id).await?;
        let status = &mut run.status;
        if !is_attended {
            status.is_pausing = false;
            status.waiting = None;
            let unfinished = std::mem::take(&mut status.items_running);
            status.items_waiting += if status.state.has_ended() { 0 } else { unfinished };
            if status.state == State::Running {
                status.state = State::Interrupted;
                status.reason = Some("no process is running it".into());
            }
        }
        Ok(run)
    }
}
